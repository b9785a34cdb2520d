//! PriorBox: an SSD's default boxes. They depend on shapes alone, and so are constants.

use relume_formats::ncnn::Parameters;

use super::Rule;
use super::axes::{Letter, UNSET};
use crate::Checked;

pub fn prior_box(p: &Parameters, bottoms: usize) -> Checked<Rule> {
    let (smallest, largest, ratios) = (p.floats(0)?, p.floats(1)?, p.floats(2)?);
    if smallest.is_empty() || ![0, smallest.len()].contains(&largest.len()) {
        return Err(format!("it has {} least sizes and {} greatest", smallest.len(), largest.len()));
    }
    let variances = [p.float(3, 0.1)?, p.float(4, 0.1)?, p.float(5, 0.2)?, p.float(6, 0.2)?];
    let (flips, clips, offset) = (p.flag(7, true)?, p.flag(8, false)?, p.float(13, 0.0)?);
    let (image, steps) = ([p.int(9, 0)?, p.int(10, 0)?], [p.float(11, UNSET as f32)?, p.float(12, UNSET as f32)?]);
    // MMDetection rounds the step up, and centres a box on a pixel.
    let (rounds_step, centres_on_pixel) = (p.flag(14, false)?, p.flag(15, false)?);
    // MXNet's sizes are shares of the image, and its variances are DetectionOutput's.
    let is_mxnet = bottoms == 1 && image == [UNSET; 2] && largest.is_empty();
    let least_bottoms = if !is_mxnet && image.contains(&UNSET) { 2 } else { 1 };

    Rule::joining(least_bottoms..=2, move |plan, x, _| {
        let cells = [Letter::W, Letter::H].map(|letter| letter.size(x[0]));
        let image = [0, 1].map(|axis| match image[axis] {
            _ if is_mxnet => 1.0,
            UNSET => [Letter::W, Letter::H][axis].size(x[1]) as f32,
            given => given as f32,
        });
        let steps = [0, 1].map(|axis| match image[axis] / cells[axis] as f32 {
            _ if steps[axis] != UNSET as f32 => steps[axis],
            step if rounds_step && !is_mxnet => step.ceil(),
            step => step,
        });
        let first = steps.map(|step| offset * if centres_on_pixel && !is_mxnet { step - 1.0 } else { step });
        let sizes = match is_mxnet {
            true => mxnet_sizes(&smallest, &ratios, cells[1] as f32 / cells[0] as f32),
            false => caffe_sizes(&smallest, &largest, &ratios, flips),
        };
        let (rows, count) = (if is_mxnet { 1 } else { 2 }, cells[0] * cells[1] * sizes.len());
        let boxes = plan.routine("priors", &[], &[rows, 4 * count], move |_, out| {
            let (boxes, rest) = out.as_chunks_mut().0.split_at_mut(count);
            rest.fill(variances);
            for (row, boxes) in boxes.chunks_exact_mut(cells[0] * sizes.len()).enumerate() {
                let mut centre = [first[0], first[1] + row as f32 * steps[1]];
                for boxes in boxes.chunks_exact_mut(sizes.len()) {
                    for (corners, size) in boxes.iter_mut().zip(&sizes) {
                        let sides = [(0, -0.5), (1, -0.5), (0, 0.5), (1, 0.5)];
                        *corners = sides.map(|(axis, half)| (centre[axis] + size[axis] * half) / image[axis]);
                        *corners = if clips { corners.map(|at| at.clamp(0.0, 1.0)) } else { *corners };
                    }
                    centre[0] += steps[0];
                }
            }
        })?;
        Ok(if is_mxnet { boxes.viewed(&[4 * count]) } else { boxes })
    })
}

/// The width and the height of each box of a cell.
fn caffe_sizes(smallest: &[f32], largest: &[f32], ratios: &[f32], flips: bool) -> Vec<[f32; 2]> {
    let mut sizes = Vec::new();
    for (index, &side) in smallest.iter().enumerate() {
        sizes.push([side; 2]);
        sizes.extend(largest.get(index).map(|large| [(side * large).sqrt(); 2]));
        for ratio in ratios {
            let [long, short] = [side * ratio.sqrt(), side / ratio.sqrt()];
            sizes.extend(&[[long, short], [short, long]][..1 + usize::from(flips)]);
        }
    }
    sizes
}

fn mxnet_sizes(sides: &[f32], ratios: &[f32], aspect: f32) -> Vec<[f32; 2]> {
    let stretched = ratios.iter().skip(1).map(|ratio| [sides[0] * aspect * ratio.sqrt(), sides[0] / ratio.sqrt()]);
    sides.iter().map(|&side| [side * aspect, side]).chain(stretched).collect()
}
