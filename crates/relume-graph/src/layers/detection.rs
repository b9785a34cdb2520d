//! The heads of detectors: boxes are decoded, sorted by score, and thinned by non-maximum suppression.

use relume_formats::ncnn::Parameters;

use super::axes::{self, UNSET};
use super::{ANY, Rule};
use crate::Checked;

/// Label, score, left, top, right, bottom.
const DETECTIONS: &[&[usize]] = &[&[6]];

#[derive(Clone, Copy)]
struct Candidate {
    label: usize,
    score: f32,
    /// Left, top, right, bottom.
    corners: [f32; 4],
}

impl Candidate {
    fn row(self) -> [f32; 6] {
        let [left, top, right, bottom] = self.corners;
        [self.label as f32, self.score, left, top, right, bottom]
    }

    /// Intersection over union.
    fn overlap(&self, other: &Self) -> f32 {
        let (a, b) = (self.corners, other.corners);
        let shared = |axis: usize| (a[axis + 2].min(b[axis + 2]) - a[axis].max(b[axis])).max(0.0);
        let (area, both) =
            (|[left, top, right, bottom]: [f32; 4]| (right - left) * (bottom - top), shared(0) * shared(1));
        both / (area(a) + area(b) - both)
    }
}

fn around([x, y]: [f32; 2], [width, height]: [f32; 2]) -> [f32; 4] {
    [x - width * 0.5, y - height * 0.5, x + width * 0.5, y + height * 0.5]
}

/// An anchor, moved by shares of its size and scaled by exponents.
fn moved(anchor: [f32; 4], deltas: [f32; 4]) -> [f32; 4] {
    let size = [anchor[2] - anchor[0], anchor[3] - anchor[1]];
    let centre = [0, 1].map(|axis| deltas[axis] * size[axis] + (anchor[axis] + anchor[axis + 2]) * 0.5);
    around(centre, [0, 1].map(|axis| deltas[axis + 2].exp() * size[axis]))
}

/// Best first, by Hoare's quicksort about the middle. Flat parts of a picture give equal scores, whose order decides
/// which boxes are kept, and this sort leaves them in ncnn's.
fn sort(boxes: &mut [Candidate]) {
    let mut pending = vec![(0, boxes.len())];
    while let Some((start, end)) = pending.pop() {
        if end - start < 2 {
            continue;
        }
        // What lies before `low` is at least the pivot, and what lies from `high` on at most.
        let (pivot, mut low, mut high) = (boxes[(start + end - 1) / 2].score, start, end);
        while low < high {
            low += boxes[low..].iter().take_while(|own| own.score > pivot).count();
            high -= boxes[..high].iter().rev().take_while(|own| own.score < pivot).count();
            if low < high {
                boxes.swap(low, high - 1);
                (low, high) = (low + 1, high - 1);
            }
        }
        pending.extend([(start, high), (low, end)]);
    }
}

/// Of the best `most`, those that overlap no better one that is kept by more than `threshold`.
fn suppress(mut boxes: Vec<Candidate>, most: usize, threshold: f32) -> Vec<Candidate> {
    sort(&mut boxes);
    let mut kept = Vec::<Candidate>::new();
    for candidate in boxes.into_iter().take(most) {
        if !kept.iter().any(|better| candidate.overlap(better) > threshold) {
            kept.push(candidate);
        }
    }
    kept
}

/// A count of which 0 or less means no limit.
fn limit(p: &Parameters, id: u8, default: i32) -> Checked<usize> {
    Ok(usize::try_from(p.int(id, default)?).ok().filter(|&most| most > 0).unwrap_or(usize::MAX))
}

/// DetectionOutput, of offsets, confidences and priors. Class 0 is the background.
pub fn ssd(p: &Parameters) -> Checked<Rule> {
    // MXNet's confidences have a row for each class, and its priors no variances.
    let stated = if p.int(0, 0)? == UNSET { None } else { Some(p.count(0, 0)?) };
    let (overlap, most_of_class, most, least) =
        (p.float(1, 0.05)?, limit(p, 2, 300)?, limit(p, 3, 100)?, p.float(4, 0.5)?);
    let variances = [p.float(5, 0.1)?, p.float(6, 0.1)?, p.float(7, 0.2)?, p.float(8, 0.2)?];
    Rule::new(3..=3, 1..=1, move |plan, x, _| {
        let priors = x[2].elements() / if stated.is_some() { 8 } else { 4 };
        let classes = stated.unwrap_or(x[1].elements() / x[1].width());
        if priors == 0 || x[0].elements() < 4 * priors || x[1].elements() < classes * priors {
            return Err(format!("it wants 4 offsets and {classes} confidences for each of {priors} priors"));
        }
        plan.lists("detect", x, (most.min(classes * priors), DETECTIONS), move |x| {
            let (offsets, (anchors, own_variances)) = (x[0].as_chunks::<4>().0, x[2].as_chunks().0.split_at(priors));
            let mut found = Vec::new();
            for label in 1..classes {
                let candidate = |prior: usize| {
                    let score = x[1][if stated.is_some() { prior * classes + label } else { label * priors + prior }];
                    let variances = if stated.is_some() { own_variances[prior] } else { variances };
                    let deltas = || [0, 1, 2, 3].map(|at| variances[at] * offsets[prior][at]);
                    (score > least).then(|| Candidate { label, score, corners: moved(anchors[prior], deltas()) })
                };
                found.extend(suppress((0..priors).filter_map(candidate).collect(), most_of_class, overlap));
            }
            sort(&mut found);
            found.into_iter().map(Candidate::row).collect()
        })
    })
}

fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

/// The heads of YOLOv2 and YOLOv3. Labels start at 1, as if there were a background.
pub fn yolo(kind: &str, p: &Parameters, bottoms: usize) -> Checked<Rule> {
    let (classes, per_cell, least, overlap) = (p.count(0, 20)?, p.count(1, 5)?, p.float(2, 0.01)?, p.float(3, 0.45)?);
    let (is_v3, sizes, strides) = (kind == "Yolov3DetectionOutput", p.floats(4)?, p.floats(6)?);
    // ncnnoptimize writes the bits of the mask's floats as whole numbers.
    let index = |entry: f32| (if entry >= 8_388_608.0 { f32::from_bits(entry as u32) } else { entry }) as usize;
    let mask: Vec<_> = p.floats(5)?.into_iter().map(index).collect();
    let anchor =
        |slot: usize| sizes.as_chunks::<2>().0.get(if is_v3 { *mask.get(slot)? } else { slot % per_cell }).copied();
    let anchors =
        (0..bottoms * per_cell).map(anchor).collect::<Option<Vec<_>>>().filter(|_| !is_v3 || strides.len() >= bottoms);
    let anchors =
        anchors.ok_or_else(|| format!("it lacks anchors or strides for {per_cell} boxes of {bottoms} bottoms"))?;
    Rule::new(ANY, 1..=bottoms.max(1), move |plan, x, _| {
        let grids = x.iter().map(|&head| axes::three_axes(head)).collect::<Checked<Vec<_>>>()?;
        if grids.iter().any(|[channels, ..]| channels / per_cell != 5 + classes) {
            return Err(format!("it wants {per_cell} × (5 + {classes}) channels"));
        }
        let most = grids.iter().map(|[_, height, width]| per_cell * height * width).sum();
        let (pixels, anchors, strides) =
            (Vec::from_iter(x.iter().map(|x| x.permuted(&[1, 2, 0]))), anchors.clone(), strides.clone());
        let list = plan.lists("detect", &pixels, (most, DETECTIONS), move |x| {
            let mut found = Vec::new();
            for (slot, anchor) in anchors.iter().enumerate() {
                let (head, [channels, height, width]) = (slot / per_cell, grids[slot / per_cell]);
                let cells = [width as f32, height as f32];
                // The anchors of YOLOv2 are in cells, and those of YOLOv3 in pixels.
                let units = cells.map(|cells| if is_v3 { (strides[head] * cells).trunc() } else { cells });
                for (cell, pixel) in x[head].chunks_exact(channels).enumerate() {
                    let (own, logits) = pixel[slot % per_cell * (5 + classes)..][..5 + classes].split_at(5);
                    let best =
                        (1..classes).fold(0, |best, class| if logits[class] > logits[best] { class } else { best });
                    let score = match is_v3 {
                        // Not the product of two sigmoids, but what ncnn computes.
                        true => 1.0 / (1.0 + (-own[4]).exp() * (1.0 + (-logits[best]).exp())),
                        false => sigmoid(own[4]) / logits.iter().map(|logit| (logit - logits[best]).exp()).sum::<f32>(),
                    };
                    if score >= least {
                        let place = [cell % width, cell / width];
                        let centre = [0, 1].map(|axis| (place[axis] as f32 + sigmoid(own[axis])) / cells[axis]);
                        let size = [0, 1].map(|axis| own[2 + axis].exp() * anchor[axis] / units[axis]);
                        found.push(Candidate { label: best + 1, score, corners: around(centre, size) });
                    }
                }
            }
            suppress(found, usize::MAX, overlap).into_iter().map(Candidate::row).collect()
        })?;
        Ok([&list[..], &x[1..]].concat())
    })
}

/// Faster R-CNN's regions and their scores, of objectness, offsets, and the image's height, width and scale.
pub fn proposal(p: &Parameters) -> Checked<Rule> {
    const ANCHORS: usize = 9;
    let (stride, base, least_side) = (p.float(0, 16.0)?, p.float(1, 16.0)?, p.float(5, 16.0)?);
    let (most_before, most, overlap) = (limit(p, 2, 6000)?, limit(p, 3, 300)?, p.float(4, 0.7)?);
    let anchor = move |index: usize| {
        let (ratio, scale): (f32, f32) = ([0.5, 1.0, 2.0][index / 3], [8.0, 16.0, 32.0][index % 3]);
        let width = (base / ratio.sqrt()).round();
        [width * scale, (width * ratio).round() * scale]
    };
    Rule::new(3..=3, 1..=2, move |plan, x, _| {
        let ([channels, height, width], cells) = (axes::three_axes(x[0])?, x[0].elements() / x[0].shape()[0]);
        if channels < 2 * ANCHORS || x[1].shape() != [4 * ANCHORS, height, width] || x[2].elements() < 3 {
            return Err("it wants 18 channels of scores, 36 of offsets, and the image's height, width and scale".into());
        }
        plan.lists("propose", x, (most.min(ANCHORS * cells), &[&[1, 4], &[1, 1]]), move |x| {
            let (ends, least) = ([x[2][1] - 1.0, x[2][0] - 1.0], least_side * x[2][2]);
            let candidate = |index: usize| {
                let (own, cell) = (index / cells, index % cells);
                let centre = [cell % width, cell / width].map(|at| base * 0.5 + at as f32 * stride);
                let corners =
                    moved(around(centre, anchor(own)), [0, 1, 2, 3].map(|at| x[1][(4 * own + at) * cells + cell]));
                let corners = [0, 1, 2, 3].map(|at| corners[at].min(ends[at % 2]).max(0.0));
                let is_large = (0..2).all(|axis| corners[axis + 2] - corners[axis] + 1.0 >= least);
                is_large.then(|| Candidate { label: 0, score: x[0][ANCHORS * cells + index], corners })
            };
            let kept = suppress((0..ANCHORS * cells).filter_map(candidate).collect(), most_before, overlap);
            let row = |Candidate { score, corners: [left, top, right, bottom], .. }| [left, top, right, bottom, score];
            kept.into_iter().map(row).collect()
        })
    })
}
