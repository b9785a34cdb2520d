//! Einsum. Converters spell an equation with the letters from `i` on, and give the first ones to the result.

use relume_formats::ncnn::Parameters;
use relume_tensor::element_count;

use super::{Rule, axes};
use crate::Checked;
use crate::plan::{Plan, Value};

const LETTERS: usize = 16;
/// The products of an equation that is not a product of matrices, and is summed term by term.
const MOST_TERMS: usize = 1 << 32;

pub fn einsum(p: &Parameters) -> Checked<Rule> {
    let letters = p.ints(0)?.iter().map(|&code| u8::try_from(code).map_or('?', char::from));
    let equation = Some(letters.collect::<String>()).filter(|text| text != "ii").unwrap_or_else(|| "ii->".into());
    let numbered = |term: &str| {
        term.bytes().map(|letter| Some(usize::from(letter.checked_sub(b'i')?)).filter(|&n| n < LETTERS)).collect()
    };
    let parsed = equation.split_once("->").filter(|(_, result)| result.len() <= 4).and_then(|(operands, result)| {
        Some((operands.split(',').map(numbered).collect::<Option<Vec<Vec<usize>>>>()?, result.len()))
    });
    let (terms, kept) =
        parsed.ok_or_else(|| format!("{:.40} is not an equation in the letters i to x", format!("{equation:?}")))?;
    Rule::joining(terms.len()..=terms.len(), move |plan, x, _| {
        let mut sizes = [None; LETTERS];
        for (term, x) in terms.iter().zip(x) {
            let agrees = |(&letter, &size): (&usize, &usize)| *sizes[letter].get_or_insert(size) == size;
            if term.len() != x.rank() || !term.iter().zip(x.shape()).all(agrees) {
                return Err(format!("they do not fit its equation, {equation}"));
            }
        }
        let sizes = sizes.map(|size| size.unwrap_or(1));
        let shape = axes::blob_shape(sizes[..kept].iter().copied())?;
        let y = match &terms[..] {
            [a, b] if is_product(a, b, kept) => product(plan, [(x[0], a), (x[1], b)], &sizes, kept)?,
            _ => term_by_term(plan, x, terms.clone(), sizes, kept)?,
        };
        plan.reshape(y, &shape)
    })
}

/// Whether no letter repeats within a term, and all that are summed are in both.
fn is_product(a: &[usize], b: &[usize], kept: usize) -> bool {
    (0..LETTERS).all(|letter| match [a, b].map(|term| term.iter().filter(|&&own| own == letter).count()) {
        [1, 1] => true,
        [0, 0] => letter >= kept,
        [0, 1] | [1, 0] => letter < kept,
        _ => false,
    })
}

fn product(plan: &mut Plan, [a, b]: [(Value, &Vec<usize>); 2], sizes: &[usize], kept: usize) -> Checked<Value> {
    let having = |range: std::ops::Range<usize>, is_in: [bool; 2]| -> Vec<usize> {
        range.filter(|letter| [a.1.contains(letter), b.1.contains(letter)] == is_in).collect()
    };
    let (batch, summed) = (having(0..kept, [true; 2]), having(kept..LETTERS, [true; 2]));
    let (rows, columns) = (having(0..kept, [true, false]), having(0..kept, [false, true]));
    let place = |letters: &[usize], letter: &usize| letters.iter().position(|own| own == letter).expect("it is there");
    let mut arranged = |(x, term): (Value, &Vec<usize>), groups: [&[usize]; 3]| {
        let order: Vec<_> = groups.concat().iter().map(|letter| place(term, letter)).collect();
        plan.reshape(x.permuted(&order), &groups.map(|group| group.iter().map(|&letter| sizes[letter]).product()))
    };
    let (a, b) = (arranged(a, [&batch, &rows, &summed])?, arranged(b, [&batch, &summed, &columns])?);
    let (y, letters) = (plan.multiply(a, b)?, [batch, rows, columns].concat());
    let y = plan.reshape(y, &letters.iter().map(|&letter| sizes[letter]).collect::<Vec<_>>())?;
    Ok(y.permuted(&(0..kept).map(|letter| place(&letters, &letter)).collect::<Vec<_>>()))
}

fn term_by_term(
    plan: &mut Plan,
    x: &[Value],
    terms: Vec<Vec<usize>>,
    sizes: [usize; LETTERS],
    kept: usize,
) -> Checked<Value> {
    let count = element_count(&sizes).filter(|&count| count <= MOST_TERMS);
    let count = count.ok_or_else(|| format!("its equation would sum over {MOST_TERMS} products"))?;
    let results = sizes[..kept].iter().product::<usize>();
    plan.routine("einsum", x, &[results], move |x, out| {
        let mut indices = [0; LETTERS];
        for sum in out {
            *sum = 0.0;
            for _ in 0..count / results {
                let place =
                    |term: &[usize]| term.iter().fold(0, |place, &letter| place * sizes[letter] + indices[letter]);
                *sum += terms.iter().zip(x).map(|(term, x)| x[place(term)]).product::<f32>();
                // Counts on, with the last letter fastest.
                for (index, size) in indices.iter_mut().zip(sizes).rev().filter(|&(_, size)| size > 1) {
                    *index = (*index + 1) % size;
                    if *index > 0 {
                        break;
                    }
                }
            }
        }
    })
}
