//! The one way in which tags are written: as the program gave them, which under an MPI is a field of ours.

use serde::{Deserialize, Serialize};
use weftline_trace::Arg;

use crate::limits::{BODY_SPACE, SERVICE_SPACE, contexts};

/// Which layer makes an endpoint's tags.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Dialect {
    /// The program's own, beside those of streams and calls.
    Services,
    OpenMpiUcx,
    OpenMpiLibfabric,
    MpichUcx,
    MpichLibfabric,
    Nccl,
    /// The program's own.
    #[default]
    #[serde(other)]
    Plain,
}

/// What a tag, or a receive's tag and mask, stands for.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct Reading {
    /// Such as `tag 42`, `any tag`, `port 7` or `MPI_Allreduce`.
    pub name: String,
    /// Such as `space 2` or `communicator 3`. It is empty for the usual one.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub scope: String,
    /// The name is a collective's.
    pub is_collective: bool,
    /// For a collective of one of our own groups: that group, and which of its collectives this is, from 1.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub group: String,
    pub number: u64,
    /// The sender's rank in the scope, if the tag holds that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<u32>,
    /// The program's own tag, if there is just one.
    #[serde(skip)]
    pub tag: Option<u64>,
}

impl Reading {
    pub(crate) fn named(name: impl Into<String>) -> Self {
        Self { name: name.into(), ..Self::default() }
    }

    fn of_tag(tag: u64, mask: u64) -> Self {
        match mask {
            0 => Self::named("any tag"),
            u64::MAX => Self { tag: Some(tag), ..Self::named(format!("tag {}", Arg::Tag.value(tag))) },
            _ => Self::named(format!("tag {} under mask {mask:#x}", Arg::Tag.value(tag))),
        }
    }

    fn within(self, scope: impl Into<String>) -> Self {
        Self { scope: scope.into(), ..self }
    }
}

impl std::fmt::Display for Reading {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.name)?;
        if self.scope.is_empty() { Ok(()) } else { write!(f, " of {}", self.scope) }
    }
}

/// The low bit and the width of a field.
type Field = (u32, u32);

const fn bits_of((low, width): Field) -> u64 {
    ((1 << width) - 1) << low
}

/// Where an MPI puts things in our 64 bits.
struct Layout {
    tag: Field,
    source: Option<Field>,
    context: Field,
}

/// Open MPI's collectives, from tag -10 downwards.
const OPEN_MPI_CALLS: [&str; 17] = [
    "Allgather",
    "Allgatherv",
    "Allreduce",
    "Alltoall",
    "Alltoallv",
    "Alltoallw",
    "Barrier",
    "Bcast",
    "Exscan",
    "Gather",
    "Gatherv",
    "Reduce",
    "Reduce_scatter",
    "Reduce_scatter_block",
    "Scan",
    "Scatter",
    "Scatterv",
];

fn mpich_call(tag: u64) -> Option<&'static str> {
    Some(match tag {
        1 => "Barrier",
        2 => "Bcast",
        3 => "Gather",
        4 => "Gatherv",
        5 => "Scatter",
        6 => "Scatterv",
        7 => "Allgather",
        8 => "Allgatherv",
        9 => "Alltoall",
        10 => "Alltoallv",
        11 => "Reduce",
        14 => "Allreduce",
        17 => "Reduce_scatter",
        20 => "Scan",
        24 => "Exscan",
        25 => "Alltoallw",
        28 => "Reduce_scatter_block",
        _ => return None,
    })
}

impl Dialect {
    /// That of a worker of UCX's interface, whose program has said which bits of a tag name its sender.
    pub fn of_ucx(sender_mask: Option<u64>) -> Self {
        const OPEN_MPI_SENDER: u64 = 0x8000_00ff_ffff_ffff;
        match sender_mask {
            Some(OPEN_MPI_SENDER) => Self::OpenMpiUcx,
            None if has_mpich() => Self::MpichUcx,
            _ => Self::Plain,
        }
    }

    /// That of an endpoint of the libfabric provider.
    pub fn of_libfabric() -> Self {
        if weftline_sys::library::is_loaded("libmpi.so.40") {
            Self::OpenMpiLibfabric
        } else if has_mpich() {
            Self::MpichLibfabric
        } else {
            Self::Plain
        }
    }

    /// Whether only the ranks of one job are ever given the endpoint's address.
    pub fn is_a_jobs(self) -> bool {
        !matches!(self, Self::Plain | Self::Services)
    }

    pub fn is_mpi(self) -> bool {
        self.layout().is_some()
    }

    /// Whether the MPI carries messages within a host by itself.
    pub fn is_mpich(self) -> bool {
        matches!(self, Self::MpichUcx | Self::MpichLibfabric)
    }

    /// The bits of an MPI's tag that hold the communicator and, if it is there, the sender.
    pub const fn sender_bits(self) -> u64 {
        match self.layout() {
            Some(Layout { source: Some(source), context, .. }) => bits_of(source) | bits_of(context),
            Some(Layout { context, .. }) => bits_of(context),
            None => 0,
        }
    }

    const fn layout(self) -> Option<Layout> {
        Some(match self {
            Self::OpenMpiUcx => Layout { tag: (40, 24), source: Some((20, 20)), context: (0, 20) },
            Self::OpenMpiLibfabric => Layout { tag: (0, 32), source: None, context: (34, 30) },
            // The bits above its 28 are flags.
            Self::MpichUcx => Layout { tag: (0, 28), source: Some((32, 16)), context: (48, 16) },
            Self::MpichLibfabric => Layout { tag: (0, 28), source: None, context: (31, 16) },
            _ => return None,
        })
    }

    /// What a message's context and tag stand for, as far as `mask` compares the tag.
    pub fn read(self, context: u16, tag: u64, mask: u64) -> Reading {
        let low_half = || Reading::of_tag(tag & u64::from(u32::MAX), u64::MAX);
        match (self.layout(), context) {
            (Some(layout), 0) => self.read_mpi(&layout, tag, mask),
            (Some(_), _) => Reading::named("a message of the MPI's own"),
            (None, 0) => Reading::of_tag(tag, mask),
            (None, contexts::COLLECTIVES) => {
                Reading { is_collective: true, ..Reading::named("a collective") }
            }
            (None, contexts::GROUP_MESSAGES) => low_half().within("a group"),
            (None, contexts::FORMING) => Reading::named("the forming of a group"),
            (None, contexts::MANIFESTS) => Reading::of_tag(tag, mask).within("the tensors"),
            (None, contexts::TENSORS) => Reading::named("a tensor's bytes"),
            _ if self == Self::Services && context == u16::from(BODY_SPACE) => {
                Reading::named("a call's body")
            }
            // By the top byte, which is the message's kind.
            _ if self == Self::Services && context == u16::from(SERVICE_SPACE) => {
                Reading::named(["a stream", "a call", "a group"][(tag >> 60).min(2) as usize])
            }
            _ => Reading::of_tag(tag, mask).within(format!("space {context}")),
        }
    }

    /// Whether what waits in a context only serves something that is listed by itself, or is always there.
    pub(crate) fn hides(self, context: u16, is_receive: bool) -> bool {
        context == contexts::COLLECTIVES
            || (self == Self::Services && context == u16::from(SERVICE_SPACE))
            || (self.is_mpi() && context != 0 && is_receive)
    }

    fn read_mpi(self, layout: &Layout, tag: u64, mask: u64) -> Reading {
        let field = |field @ (low, _): Field| (mask >> low & 1 != 0).then_some((tag & bits_of(field)) >> low);
        let (number, context) = (field(layout.tag), field(layout.context).unwrap_or(0));
        let mut source = layout.source.and_then(field).map(|rank| rank as u32);
        let (communicator, collective) = if self.is_mpich() {
            // Bit 0 marks collectives, and the next two a part of the communicator, which has ranks of its own.
            source = source.filter(|_| context & 6 == 0);
            (context >> 4, (context & 1 != 0).then(|| number.and_then(mpich_call)))
        } else {
            let below_zero = number.filter(|number| number >> (layout.tag.1 - 1) != 0);
            let call = |number: u64| ((1 << layout.tag.1) - number).checked_sub(10);
            (context, below_zero.map(|number| OPEN_MPI_CALLS.get(call(number)? as usize).copied()))
        };
        let reading = match (collective, number) {
            (Some(Some(call)), _) => Reading::named(format!("MPI_{call}")),
            (Some(None), _) => Reading::named("a collective"),
            (None, Some(number)) => Reading::of_tag(number, u64::MAX),
            (None, None) => Reading::of_tag(0, 0),
        };
        let scope = if communicator == 0 { String::new() } else { format!("communicator {communicator}") };
        Reading { is_collective: collective.is_some(), source, scope, ..reading }
    }
}

fn has_mpich() -> bool {
    ["libmpich.so.12", "libmpi.so.12"].into_iter().any(weftline_sys::library::is_loaded)
}

#[test]
fn each_mpis_bits_are_read_as_its_ranks_and_tags() {
    use Dialect::*;
    let all = u64::MAX;
    let cases = [
        (OpenMpiUcx, 0, 0x0000_2a00_0030_0000, all, "tag 42", Some(3)),
        (OpenMpiUcx, 0, 0x0000_0000_0000_0005, 0x8000_0000_000f_ffff, "any tag of communicator 5", None),
        (OpenMpiUcx, 0, 0xffff_f400_0020_0000, all, "MPI_Allreduce", Some(2)),
        (OpenMpiUcx, 0, 0xffff_0000_0020_0000, all, "a collective", Some(2)),
        (OpenMpiLibfabric, 0, 0x0000_000c_0000_002a, !(1 << 32), "tag 42 of communicator 3", None),
        (OpenMpiLibfabric, 0, 0x0000_0000_ffff_fff0, all, "MPI_Barrier", None),
        (MpichUcx, 0, 0x0000_0001_0000_002a, !(3 << 29), "tag 42", Some(1)),
        (MpichUcx, 0, 0x0001_0002_1000_000e, all, "MPI_Allreduce", Some(2)),
        (MpichUcx, 0, 0x0005_0001_1000_000e, all, "MPI_Allreduce", None),
        (MpichLibfabric, 0, 0x30 << 31, !0x7fff_ffff, "any tag of communicator 3", None),
        (Plain, 7, 1 << 40, all, "tag 0x10000000000 of space 7", None),
        (Plain, 0, 16, 0xf0, "tag 16 under mask 0xf0", None),
        (Services, 7, 18 << 56 | 9, all, "a call", None),
        (Services, contexts::GROUP_MESSAGES, 3 << 32 | 9, all, "tag 9 of a group", None),
    ];
    for (dialect, context, tag, mask, text, source) in cases {
        let reading = dialect.read(context, tag, mask);
        assert_eq!((&*reading.to_string(), reading.source), (text, source), "{dialect:?} {tag:#x}");
    }
}
