//! Prompt lookup: the draft is what followed the last tokens where they occurred before.

/// Shorter matches occur by chance.
const SHORTEST_MATCH: usize = 2;
/// Longer matches predict no better.
const LONGEST_MATCH: usize = 12;
/// How far back the search goes, so that its cost does not grow with an answer.
const WINDOW: usize = 8192;

/// What followed the longest earlier match of the end of `seen`, there or in an encoder's `source`. Of equal matches
/// the latest counts, and a short match vouches for few tokens.
pub fn continuation<'a>(source: &'a [u32], seen: &'a [u32]) -> &'a [u32] {
    let places = |text: &'a [u32]| (text.len().saturating_sub(WINDOW)..text.len()).map(|place| text.split_at(place));
    let matching = |before: &[u32]| {
        before.iter().rev().zip(seen.iter().rev()).take(LONGEST_MATCH).take_while(|(a, b)| a == b).count()
    };
    let candidates = places(seen).chain(places(source)).map(|(before, after)| (matching(before), after));
    match candidates.max_by_key(|&(length, _)| length) {
        Some((length @ SHORTEST_MATCH.., after)) => &after[..after.len().min(2 * length - 2)],
        _ => &[],
    }
}
