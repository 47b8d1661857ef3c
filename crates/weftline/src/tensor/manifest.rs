//! What is said of tensors, and how that travels.

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// The most axes of one tensor.
pub const MAX_AXES: usize = 64;
/// The most that the description of one message's tensors may take.
pub const MAX_MANIFEST_BYTES: usize = 16 << 20;

/// All of a dense tensor but its bytes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Spec {
    /// Its name. A lone tensor's is empty.
    pub name: String,
    /// The type of its elements, as NumPy and PyTorch name it: `bool`, `int64`, `bfloat16`, `float8_e4m3fn`, …
    pub dtype: String,
    /// Its extent along each axis.
    pub shape: Vec<u64>,
    /// Its axes as they lie in memory, from the outermost. C order is 0, 1, 2, …
    pub order: Vec<u8>,
}

impl Spec {
    /// A tensor in C order.
    pub fn new(name: impl Into<String>, dtype: impl Into<String>, shape: impl Into<Vec<u64>>) -> Self {
        let shape = shape.into();
        Self {
            name: name.into(),
            dtype: dtype.into(),
            order: (0..=u8::MAX).take(shape.len()).collect(),
            shape,
        }
    }

    /// With its axes in this order. PyTorch's `channels_last` is 0, 2, 3, 1.
    #[must_use]
    pub fn in_order(self, order: impl Into<Vec<u8>>) -> Self {
        Self { order: order.into(), ..self }
    }

    /// The bytes in an element. The first number in a type's name is its bits, and an ending such as `_x2` packs them.
    fn element_bytes(&self) -> Option<u64> {
        let numbers = self.dtype.split(|letter: char| !letter.is_ascii_digit());
        let bits = numbers.filter(|digits| !digits.is_empty()).map(str::parse::<u64>).next();
        let packed = self.dtype.rsplit_once("_x").and_then(|(_, count)| count.parse().ok()).unwrap_or(1);
        let bits = if self.dtype == "bool" { 8 } else { bits?.ok()?.checked_mul(packed)? };
        (bits > 0 && bits.is_multiple_of(8)).then_some(bits / 8)
    }

    /// Its length in bytes.
    ///
    /// # Errors
    /// Its type has no size, its order is not one of its axes, or it is longer than any memory.
    #[expect(clippy::len_without_is_empty)]
    pub fn len(&self) -> Result<usize> {
        let wrong = |what: &str| Error::Invalid(format!("tensor {:?} {what}", self.name));
        let axes = self.shape.len();
        if axes > MAX_AXES {
            return Err(wrong(&format!("has {axes} axes, and the limit is {MAX_AXES}")));
        } else if self.order.len() != axes || !(0..axes as u8).all(|axis| self.order.contains(&axis)) {
            return Err(wrong(&format!("has {axes} axes, which cannot be in the order {:?}", self.order)));
        }
        let element = self
            .element_bytes()
            .ok_or_else(|| wrong(&format!("is of {:?}, which has no size", self.dtype)))?;
        let len = self.shape.iter().fold(element, |len, &extent| len.saturating_mul(extent));
        isize::try_from(len).map(|len| len as usize).map_err(|_| wrong("is longer than any memory"))
    }

    /// Whether the same elements lie at the same places. The order of axes of one element makes no difference.
    fn fits(&self, other: &Self) -> bool {
        fn long_axes(spec: &Spec) -> impl Iterator<Item = &u8> {
            spec.order.iter().filter(|&&axis| spec.shape.get(usize::from(axis)) != Some(&1))
        }
        (&self.name, &self.dtype, &self.shape) == (&other.name, &other.dtype, &other.shape)
            && (self.shape.contains(&0) || long_axes(self).eq(long_axes(other)))
    }
}

impl std::fmt::Display for Spec {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?} of {} {:?}", self.name, self.dtype.escape_debug(), self.shape)?;
        if self.order.is_sorted() {
            Ok(())
        } else {
            write!(f, " with its axes in the order {:?}", self.order)
        }
    }
}

/// What one message has. A vector of [`Spec`]s converts to it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Manifest {
    /// Its tensors, in the order of their bytes.
    pub specs: Vec<Spec>,
    /// Any text. Python says here how a state dict is nested.
    pub note: String,
}

impl From<Vec<Spec>> for Manifest {
    fn from(specs: Vec<Spec>) -> Self {
        Self { specs, note: String::new() }
    }
}

impl Manifest {
    /// The bytes of all its tensors. It fails as [`Spec::len`] does.
    #[expect(clippy::len_without_is_empty)]
    pub fn len(&self) -> Result<usize> {
        self.specs.iter().try_fold(0usize, |sum, spec| Ok(sum.saturating_add(spec.len()?)))
    }

    /// Checks that it has just these tensors, in this order.
    pub fn check(&self, expected: &[Spec]) -> Result<()> {
        if let Some((sent, expected)) =
            self.specs.iter().zip(expected).find(|(sent, expected)| !sent.fits(expected))
        {
            Err(Error::Invalid(format!("tensor {sent} was sent, and {expected} is expected")))
        } else if self.specs.len() != expected.len() {
            Err(Error::Invalid(format!(
                "{} tensors were sent, and {} are expected",
                self.specs.len(),
                expected.len()
            )))
        } else {
            Ok(())
        }
    }

    pub(super) fn encode(&self) -> Result<Vec<u8>> {
        let encoded = postcard::to_allocvec(self).expect("it has only strings and integers");
        match encoded.len() {
            ..=MAX_MANIFEST_BYTES => Ok(encoded),
            len => Err(Error::Invalid(format!(
                "the tensors take {len} bytes to describe, and the limit is {MAX_MANIFEST_BYTES}"
            ))),
        }
    }

    /// A peer's, for a message of `len` bytes.
    pub(super) fn decode(encoded: &[u8], len: usize) -> Result<Self> {
        let malformed = |why: String| Error::Invalid(format!("a peer sent malformed tensors: {why}"));
        let manifest: Self = postcard::from_bytes(encoded).map_err(|error| malformed(error.to_string()))?;
        match manifest.len().map_err(|error| malformed(error.to_string()))? {
            said if said == len => Ok(manifest),
            said => Err(malformed(format!("they need {said} bytes, and have {len}"))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn types_have_their_sizes() {
        let sizes = [
            ("bool", 1),
            ("uint8", 1),
            ("bfloat16", 2),
            ("float8_e4m3fn", 1),
            ("float4_e2m1fn_x2", 1),
            ("complex128", 16),
            ("datetime64[ns]", 8),
        ];
        for (dtype, size) in sizes {
            assert_eq!(Spec::new("", dtype, [3]).len().unwrap(), 3 * size, "{dtype}");
        }
        for dtype in ["", "object", "int4", "int0", "int99999999999999999999999"] {
            assert!(
                Spec::new("", dtype, [3]).len().unwrap_err().to_string().contains("has no size"),
                "{dtype}"
            );
        }
    }

    #[test]
    fn malformed_manifests_are_refused() {
        let encoded = |spec: Spec| Manifest::from(vec![spec]).encode().unwrap();
        let plain = || Spec::new("w", "int16", [2, 3]);
        assert_eq!(Manifest::decode(&encoded(plain()), 12).unwrap().specs, [plain()]);
        for (bytes, why) in [
            (vec![1], "end of buffer"),
            (encoded(plain().in_order([0, 0])), "cannot be in the order"),
            (encoded(Spec::new("w", "int16", [1; 65])), "the limit is 64"),
            (encoded(Spec::new("w", "int16", [1 << 40; 2])), "longer than any memory"),
            (encoded(Spec::new("w", "int16", [7])), "need 14 bytes, and have 12"),
        ] {
            let error = Manifest::decode(&bytes, 12).unwrap_err().to_string();
            assert!(error.contains(why), "{error}");
        }
    }

    #[test]
    fn order_counts_only_for_long_axes() {
        let manifest = Manifest::from(vec![Spec::new("w", "int8", [2, 1, 3])]);
        assert!(manifest.check(&[Spec::new("w", "int8", [2, 1, 3]).in_order([1, 0, 2])]).is_ok());
        assert!(manifest.check(&[Spec::new("w", "int8", [2, 1, 3]).in_order([2, 1, 0])]).is_err());
    }
}
