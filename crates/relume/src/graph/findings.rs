//! A graph's outputs as a person wants them: the best classes, or the boxes.

use serde::Serialize;

use super::Pass;

/// What one output blob says.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// Its name.
    pub blob: String,
    /// Its shape.
    pub shape: Vec<usize>,
    /// If it is one row of scores: the highest, best first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub classes: Option<Vec<Class>>,
    /// If a detection layer made it: all that was found, best first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub boxes: Option<Vec<Detection>>,
}

/// A class, with its score as the graph gives it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Class {
    /// Its number.
    pub id: usize,
    /// Its name, if there are labels.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
    /// A probability only if the graph ends in a softmax or a sigmoid.
    pub score: f32,
}

/// Something that was found.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Detection {
    /// What it is. Class 0 is the background.
    #[serde(flatten)]
    pub class: Class,
    /// Left, top, right and bottom: in pixels of the picture before it was resized, or without one in shares.
    #[serde(rename = "box")]
    pub corners: [f32; 4],
}

impl Pass {
    /// Reads each output. `labels` name the classes in order; a detector's may leave the background out.
    pub fn findings(&self, top: usize, labels: &[String]) -> Vec<Finding> {
        let class = |id: usize, line: Option<usize>, score| Class {
            id,
            label: line.and_then(|line| labels.get(line)).cloned(),
            score,
        };
        let has_background = labels.first().is_some_and(|first| first.to_lowercase().contains("background"));
        let size = self.size.unwrap_or([1; 2]);
        let detection = |&[id, score, left, top, right, bottom]: &[f32; 6]| Detection {
            class: class(id as usize, (id as usize).checked_sub(usize::from(!has_background)), score),
            corners: [(left, 0), (top, 1), (right, 0), (bottom, 1)].map(|(share, axis)| share * size[axis] as f32),
        };
        let findings = self.outputs.iter().map(|(blob, tensor)| {
            let (values, shape) = (tensor.to_f32(), tensor.shape().to_vec());
            let boxes = self.detections.contains(blob).then(|| values.as_chunks().0.iter().map(detection).collect());
            let classes = (boxes.is_none() && shape.contains(&values.len())).then(|| {
                let mut ids = Vec::from_iter(0..values.len());
                ids.sort_by(|&a, &b| values[b].total_cmp(&values[a]));
                ids.into_iter().take(top).map(|id| class(id, Some(id), values[id])).collect()
            });
            Finding { blob: blob.clone(), shape, classes, boxes }
        });
        findings.collect()
    }
}
