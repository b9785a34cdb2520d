//! How often a four-bit model was saved from an Intel GPU. Each save shuffles every block, and no file records it.
//!
//! A trained MLP shows it: a neuron with a large row in the up projection has a large column in the down projection.
//! Shuffling moves the columns and leaves the rows, so the two correlate only in the right order.

use relume_tensor::xpu::{SHUFFLE_PERIOD, shuffled_position};
use relume_tensor::{BlockType, DType};

use crate::stored::Source;
use crate::{Checkpoint, StoredTensor};

const BLOCK: usize = BlockType::SymInt4.weights();
/// The up and the down projection, in each naming that IPEX-LLM saves.
const PAIRS: [(&str, &str); 3] = [("up_proj", "down_proj"), ("gate_up_proj", "down_proj"), ("fc1", "fc2")];
/// How much of a model is read, as every start pays for it.
const LAYERS: usize = 3;
const NEURONS: usize = 1024;
const WIDTH: usize = 1024;
/// On SmolLM2 and Phi-1.5, the right order has a correlation of at least 0.43, and the others of at most 0.13.
const CLEAR: f64 = 0.25;
/// In standard errors, so that the few neurons of a small untrained model do not pass by chance.
const SIGNIFICANT: f64 = 4.5;

/// `None` if the weights give no clear sign.
pub fn count_saves(checkpoint: &Checkpoint) -> Option<usize> {
    let config = checkpoint.settings.config.as_ref()?;
    let width = usize::try_from(config.get("hidden_size").or(config.get("n_embd"))?.as_u64()?).ok()?;
    let mut layers: Vec<_> = checkpoint.parameters().filter_map(|down| mlp_of(checkpoint, down)).collect();
    layers.sort_by_key(|(index, ..)| *index);
    // The last layer's sign is weak, and the first's is next.
    let middle = layers.len().checked_sub(1)? / 2;
    let mut sums = Sums::default();
    layers[..=middle].iter().rev().take(LAYERS).find_map(|(_, up, down)| {
        sums.add(up, down, width)?;
        sums.verdict()
    })
}

/// The layer's number and its two projections, if `down` is one.
fn mlp_of<'a>(checkpoint: &'a Checkpoint, down: &'a StoredTensor) -> Option<(u32, &'a StoredTensor, &'a StoredTensor)> {
    let (scope, module) = down.name.strip_suffix(".weight")?.rsplit_once('.')?;
    let mut ups = PAIRS.iter().filter(|(_, own)| *own == module);
    let up = ups.find_map(|(up, _)| checkpoint.get(&format!("{scope}.{up}.weight")))?;
    Some((scope.split('.').find_map(|part| part.parse().ok())?, up, down))
}

/// Over the neurons so far, of the log RMS of their rows and columns, centred within each block.
#[derive(Default)]
struct Sums {
    neurons: usize,
    row_squares: f64,
    column_squares: f64,
    /// For each number of saves.
    products: [f64; SHUFFLE_PERIOD],
}

impl Sums {
    fn add(&mut self, up: &StoredTensor, down: &StoredTensor, width: usize) -> Option<()> {
        let (up, down) = (Matrix::of(up)?, Matrix::of(down)?);
        let row_blocks = Some(width / BLOCK).filter(|&blocks| blocks > 0 && width.is_multiple_of(BLOCK))?;
        let (neuron_blocks, rows) = (down.blocks / width, up.blocks / row_blocks);
        // A fused matrix has the gate's rows first.
        let first_row = rows.checked_sub(neuron_blocks * BLOCK)?;
        let width = width.min(WIDTH);
        for block in 0..neuron_blocks.min(NEURONS / BLOCK) {
            let (mut of_rows, mut of_columns) = ([0.0; BLOCK], [0.0; BLOCK]);
            for (neuron, sum) in of_rows.iter_mut().enumerate() {
                let start = (first_row + block * BLOCK + neuron) * row_blocks;
                *sum = (start..start + width / BLOCK).map(|index| up.squares(index).iter().sum::<f32>()).sum();
            }
            for row in 0..width {
                let squares = down.squares(row * neuron_blocks + block);
                of_columns.iter_mut().zip(squares).for_each(|(sum, square)| *sum += square);
            }
            // Padding has neurons of zeros.
            let Some((of_rows, of_columns)) = centred_logs(of_rows).zip(centred_logs(of_columns)) else { continue };
            self.neurons += BLOCK;
            for (neuron, row) in of_rows.into_iter().enumerate() {
                self.row_squares += row * row;
                self.column_squares += of_columns[neuron].powi(2);
                for (saves, product) in self.products.iter_mut().enumerate() {
                    *product += row * of_columns[shuffled_position(neuron, saves)];
                }
            }
        }
        Some(())
    }

    fn verdict(&self) -> Option<usize> {
        let correlations = self.products.map(|product| product / (self.row_squares * self.column_squares).sqrt());
        let least = CLEAR.max(SIGNIFICANT / (self.neurons as f64).sqrt());
        (0..SHUFFLE_PERIOD).find(|&saves| {
            let own = correlations[saves];
            own >= least && correlations.iter().filter(|&&other| other > own / 2.0).count() == 1
        })
    }
}

fn centred_logs(squares: [f32; BLOCK]) -> Option<[f64; BLOCK]> {
    let logs = squares.map(|square| f64::from(square).ln());
    let mean = logs.iter().sum::<f64>() / BLOCK as f64;
    mean.is_finite().then(|| logs.map(|log| log - mean))
}

/// The `sym_int4` blocks of a matrix, in either layout.
struct Matrix<'a> {
    bytes: &'a [u8],
    blocks: usize,
    is_planar: bool,
}

impl<'a> Matrix<'a> {
    fn of(tensor: &'a StoredTensor) -> Option<Self> {
        let Source::Unshaped(bytes, low_bit) = &tensor.source else { return None };
        Some(Self { bytes, blocks: bytes.len() / BlockType::SymInt4.bytes(), is_planar: low_bit.is_planar })
    }

    /// The squares of one block's weights, in their stored order.
    fn squares(&self, index: usize) -> [f32; BLOCK] {
        let (scale, codes) = match self.is_planar {
            true => (32 * self.blocks + 2 * index, 32 * index),
            false => (34 * index, 34 * index + 2),
        };
        let (mut block, mut values) = ([0; 34], [0.0; BLOCK]);
        block[..2].copy_from_slice(&self.bytes[scale..][..2]);
        block[2..].copy_from_slice(&self.bytes[codes..][..32]);
        DType::Blocks(BlockType::SymInt4).decode(&block, &mut values);
        values.map(|value| value * value)
    }
}
