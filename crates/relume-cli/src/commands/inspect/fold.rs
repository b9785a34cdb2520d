//! Folds tensors that are alike into one row: `layers_{0..5}/attention/{query,key,value}/kernel`.

use std::collections::HashMap;

use relume::TensorInfo;

/// Words are not joined into a longer name than this.
const LONGEST_NAME: usize = 84;

pub struct Folded<'a> {
    /// Pieces of the name, separators among them.
    pieces: Vec<String>,
    /// The first of them.
    pub example: &'a TensorInfo,
    pub count: usize,
}

impl Folded<'_> {
    pub fn name(&self) -> String {
        self.pieces.concat()
    }
}

pub fn fold<'a>(tensors: impl Iterator<Item = &'a TensorInfo>) -> Vec<Folded<'a>> {
    let mut rows: Vec<_> = tensors.map(|example| Folded { pieces: pieces(&example.name), example, count: 1 }).collect();
    let longest = rows.iter().map(|row| row.pieces.len()).max().unwrap_or(0).min(32);
    // The first number is the layer's.
    rows = merge(rows, |pieces| pieces.iter().position(|piece| piece.parse::<u64>().is_ok()));
    // The last piece says what a tensor is (kernel, bias), and is worth a row of its own.
    for from_end in 2..longest {
        rows = merge(rows, |pieces| pieces.len().checked_sub(from_end).filter(|&at| !pieces[at].starts_with('{')));
    }
    rows
}

/// `a/layers_1.b` is `a`, `/`, `layers_`, `1`, `.`, `b`. A name's last two parts keep their numbers.
fn pieces(name: &str) -> Vec<String> {
    let parts: Vec<&str> = name.split_inclusive(['/', '.']).collect();
    let mut pieces = Vec::new();
    for (index, part) in parts.iter().enumerate() {
        let word = part.trim_end_matches(['/', '.']);
        let stem = if index + 2 < parts.len() { word.trim_end_matches(|c: char| c.is_ascii_digit()) } else { word };
        let cuts = [stem, &word[stem.len()..], &part[word.len()..]];
        pieces.extend(cuts.into_iter().filter(|piece| !piece.is_empty()).map(String::from));
    }
    pieces
}

/// Joins the rows that have one shape and type, and names that differ only in the piece that `place` picks.
fn merge<'a>(rows: Vec<Folded<'a>>, place: impl Fn(&[String]) -> Option<usize>) -> Vec<Folded<'a>> {
    let (mut groups, mut known) = (Vec::<(Folded<'a>, Option<usize>, Vec<String>)>::new(), HashMap::new());
    for mut row in rows {
        let at = place(&row.pieces);
        let piece = at.map(|at| std::mem::take(&mut row.pieces[at])).unwrap_or_default();
        let index = *known.entry((row.pieces.clone(), &row.example.shape, &row.example.dtype)).or_insert(groups.len());
        let length = |pieces: &[String]| pieces.iter().map(|piece| piece.len() + 1).sum::<usize>();
        let fits = |variants: &[String]| {
            piece.parse::<u64>().is_ok() || row.name().len() + length(variants) + piece.len() < LONGEST_NAME
        };
        match groups.get_mut(index).filter(|(_, _, variants)| fits(variants)) {
            Some((first, _, variants)) => {
                first.count += row.count;
                variants.push(piece);
            }
            None => groups.push((row, at, vec![piece])),
        }
    }
    let spell = |(mut row, at, variants): (Folded<'a>, Option<usize>, Vec<String>)| {
        at.into_iter().for_each(|at| row.pieces[at] = set(&variants));
        row
    };
    groups.into_iter().map(spell).collect()
}

fn set(variants: &[String]) -> String {
    if let [only] = variants {
        return only.clone();
    }
    let Ok(mut numbers) = variants.iter().map(|variant| variant.parse()).collect::<Result<Vec<u64>, _>>() else {
        return format!("{{{}}}", variants.join(","));
    };
    numbers.sort_unstable();
    let runs = numbers.chunk_by(|a, b| b - a == 1).map(|run| match run {
        [first, .., last] => format!("{first}..{last}"),
        _ => run[0].to_string(),
    });
    format!("{{{}}}", runs.collect::<Vec<_>>().join(","))
}
