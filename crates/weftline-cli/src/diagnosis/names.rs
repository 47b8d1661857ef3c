//! Naming many processes in few words.

use weftline::status::Who;
use weftline::status::words::listed;

/// No list is longer, so that a sentence about a thousand ranks is as short as one about ten.
const MOST_ITEMS: usize = 6;

fn shortened(mut items: Vec<(String, usize)>) -> String {
    let rest: usize = items.iter().skip(MOST_ITEMS).map(|item| item.1).sum();
    items.truncate(MOST_ITEMS);
    listed(&Vec::from_iter(
        items.into_iter().map(|item| item.0).chain((rest > 0).then(|| format!("{rest} more"))),
    ))
}

/// Such as `rank 2`, `ranks 0, 1 and 3` or `ranks 0 to 499 and 501 to 999`.
pub fn runs(ranks: impl IntoIterator<Item = u32>) -> String {
    let ranks = Vec::from_iter(std::collections::BTreeSet::from_iter(ranks));
    let mut items = Vec::new();
    for run in ranks.chunk_by(|rank, next| rank + 1 == *next && ranks.len() > MOST_ITEMS) {
        match run {
            [first, _, .., last] => items.push((format!("{first} to {last}"), run.len())),
            few => items.extend(few.iter().map(|rank| (rank.to_string(), 1))),
        }
    }
    format!("rank{} {}", if ranks.len() == 1 { "" } else { "s" }, shortened(items))
}

/// By their ranks, if all have one.
pub fn names<'a>(processes: impl IntoIterator<Item = &'a Who>) -> String {
    let all = Vec::from_iter(processes);
    match all.iter().map(|who| who.rank).collect::<Option<Vec<_>>>() {
        Some(ranks) => runs(ranks),
        None => shortened(all.iter().map(|who| (who.to_string(), 1)).collect()),
    }
}

/// As the start of a sentence. A call's name keeps its case.
pub fn capitalized(text: &str) -> String {
    let is_prose = ["rank", "process", "endpoint", "a ", "the "].iter().any(|word| text.starts_with(word));
    if is_prose { text[..1].to_uppercase() + &text[1..] } else { text.into() }
}

#[test]
fn long_lists_become_runs_and_stay_short() {
    assert_eq!([runs([2]), runs([3, 0, 1, 2])], ["rank 2", "ranks 0, 1, 2 and 3"]);
    assert_eq!(runs((0..1000).filter(|&rank| rank != 2)), "ranks 0, 1 and 3 to 999");
    assert_eq!(runs((0..1000).step_by(2)), "ranks 0, 2, 4, 6, 8, 10 and 494 more");
}
