//! Lists of integers: pieces, the rows of plans, and page numbers. Arrays of the usual types are read at once.

use pyo3::buffer::{Element, PyUntypedBuffer};
use pyo3::intern;
use pyo3::prelude::*;
use weftline::limits::MAX_PIECES;
use weftline::{Piece, Row};

use crate::errors::invalid;
use crate::ndarray;
use crate::page_numbers::PageNumbers;

fn check_count(list: &Bound<'_, PyAny>, what: &str) -> PyResult<usize> {
    match list.len()? {
        count @ ..=MAX_PIECES => Ok(count),
        count => Err(invalid(format!("a list has {count} {what}, and the limit is {MAX_PIECES}"))),
    }
}

/// What `read` makes of the numbers of an array of `N`, if it is one.
fn numbers_of<N: Element + Copy, R>(
    py: Python<'_>,
    array: &PyUntypedBuffer,
    read: impl FnOnce(&[N]) -> R,
) -> Option<R> {
    let typed = array.as_typed::<N>().ok().filter(|_| array.format().count_bytes() == 1)?;
    Some(match typed.as_slice_ptr() {
        // SAFETY: the view keeps them, and the program is told not to change an argument during a call.
        Some(numbers) => read(unsafe { numbers.as_ref() }),
        None => read(&typed.to_vec(py).ok()?),
    })
}

/// Runs `$read` on the numbers of an array with this shape, as a slice of whichever type they have.
macro_rules! read_array {
    ($object:expr, $shape:pat, $read:expr) => {
        PyUntypedBuffer::get($object).ok().filter(|array| matches!(array.shape(), $shape)).and_then(|array| {
            let py = $object.py();
            (numbers_of::<i64, _>(py, &array, $read).or_else(|| numbers_of::<i32, _>(py, &array, $read)))
                .or_else(|| numbers_of::<u64, _>(py, &array, $read))
                .or_else(|| numbers_of::<u32, _>(py, &array, $read))
        })
    };
}

/// A tensor gives all its numbers far sooner than it gives them one by one.
fn as_list<'py>(object: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    object
        .getattr_opt(intern!(object.py(), "tolist"))?
        .map_or_else(|| Ok(object.clone()), |method| method.call0())
}

/// What `make` makes of each row of `COLUMNS` integers from 0 up, which `meaning` describes.
fn rows<const COLUMNS: usize, T>(
    list: &Bound<'_, PyAny>,
    meaning: &str,
    make: impl Fn([usize; COLUMNS]) -> Option<T> + Copy,
) -> PyResult<Vec<T>> {
    fn checked<const COLUMNS: usize, N: Copy + TryInto<usize>>(row: &[N]) -> Option<[usize; COLUMNS]> {
        let mut numbers = [0; COLUMNS];
        for (number, &given) in numbers.iter_mut().zip(<&[N; COLUMNS]>::try_from(row).ok()?) {
            *number = given.try_into().ok()?;
        }
        Some(numbers)
    }
    let count = check_count(list, "pieces")?;
    let wrong = |index: usize, row: &dyn std::fmt::Debug| {
        invalid(format!("piece {index}, {row:?}, is not {meaning}, from 0 up"))
    };
    let read = read_array!(list, &[_, _], |numbers| {
        let rows = numbers.chunks((numbers.len() / count.max(1)).max(1)).enumerate();
        rows.map(|(index, row)| checked(row).and_then(make).ok_or_else(|| wrong(index, &row))).collect()
    });
    read.unwrap_or_else(|| {
        let read = |(index, row): (usize, PyResult<Bound<'_, PyAny>>)| {
            let numbers = row
                .and_then(|row| row.try_iter()?.take(COLUMNS + 1).map(|it| it?.extract::<i64>()).collect());
            let numbers: Vec<_> = numbers.map_err(|error| {
                invalid(format!("piece {index} is not a row of {COLUMNS} integers: {error}"))
            })?;
            checked(&numbers).and_then(make).ok_or_else(|| wrong(index, &numbers))
        };
        as_list(list)?.try_iter()?.take(count).enumerate().map(read).collect()
    })
}

pub fn pieces(list: &Bound<'_, PyAny>) -> PyResult<Vec<Piece>> {
    rows(list, "a local offset, a remote offset and a length", |[local, remote, len]| {
        Some(Piece { local, remote: remote as u64, len })
    })
}

pub fn plan_rows(list: &Bound<'_, PyAny>) -> PyResult<Vec<Row>> {
    rows(
        list,
        "a buffer's index, a local offset, a key's index, a remote offset and a length",
        |[region, local, key, remote, len]| {
            Some(Row {
                region: region.try_into().ok()?,
                key: key.try_into().ok()?,
                local,
                remote: remote as u64,
                len,
            })
        },
    )
}

pub fn pages(list: &Bound<'_, PyAny>) -> PyResult<PageNumbers> {
    let wrong = || invalid(format!("page numbers are a flat list of integers from 0 to {}", u32::MAX));
    // SAFETY: the program is told not to change an argument during a call.
    if let Some(numbers) = unsafe { ndarray::integers(list) }.filter(|numbers| numbers.len() <= MAX_PIECES) {
        return PageNumbers::new(numbers, |number| number as u64).ok_or_else(wrong);
    }
    let count = check_count(list, "pages")?;
    #[allow(clippy::unnecessary_cast, reason = "it is written once for four types")]
    let read = read_array!(list, &[_], |numbers| PageNumbers::new(numbers, |number| number as u64));
    let read = match read {
        Some(pages) => pages,
        None => {
            let numbers =
                as_list(list)?.try_iter()?.take(count).map(|page| page?.extract().map_err(|_| wrong()));
            PageNumbers::new(&numbers.collect::<PyResult<Vec<u64>>>()?, |number| number)
        }
    };
    read.ok_or_else(wrong)
}
