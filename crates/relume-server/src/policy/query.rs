//! From the keys that a robot sends to the policy's cameras, state and task.

use std::collections::{BTreeMap, BTreeSet};

use relume::{Observation, Picture, Task, message, setting};
use rmpv::Value;
use serde::Serialize;

use super::array::{Array, is_numpy, is_picture, unwrap_scalar};
use super::fields::{Fields, integer_of, key_of, text_of};
use crate::failure::{Failure, Result, quoted};

/// What LIBERO, DROID, ALOHA and OpenVLA's clients call the two usual cameras.
const PRIMARY: [&str; 4] = ["image", "exterior_image_1_left", "images/cam_high", "full_image"];
const WRIST: [&str; 2] = ["wrist_image", "wrist_image_left"];
const STATE: [&str; 2] = ["state", "proprio"];
/// DROID's state comes in parts.
const STATE_PARTS: [&str; 2] = ["joint_position", "gripper_position"];
/// As Octo 1.5 and 1.0 call it.
const FRAME_MASK: [&str; 2] = ["timestep_pad_mask", "pad_mask"];
/// A prefix that any key may have.
const OBSERVATION: &str = "observation/";
/// Keys are copied for each entry below them.
const LONGEST_KEY: usize = 256;
/// A policy reads a sentence, but all of an instruction is tokenised first.
const LONGEST_TEXT: usize = 4096;
/// A message names at most so many keys.
const LISTED_KEYS: usize = 16;

/// Where a policy's inputs are looked for.
#[derive(Serialize)]
pub struct Keys {
    cameras: BTreeMap<String, Vec<String>>,
    state: &'static [&'static str],
    #[serde(skip)]
    depth_cameras: BTreeSet<String>,
    /// The keys that training had for the state's parts, and their lengths.
    #[serde(skip)]
    state_parts: Vec<(String, usize)>,
    #[serde(skip)]
    ignored: Vec<String>,
}

pub struct Query {
    /// One, unless the client keeps the history.
    pub frames: Vec<Observation>,
    pub has_history: bool,
    pub task: Task,
    pub dataset: Option<String>,
    /// The name of the episode that the frame continues.
    pub episode: Option<String>,
    pub seed: Option<u64>,
    pub reset: bool,
    /// The keys that mean nothing to the policy.
    pub unused: String,
}

/// The fields of a request, with nested maps as paths.
pub fn flatten(value: Value) -> Result<Fields> {
    let Value::Map(entries) = value else {
        return Err(Failure::invalid("the request must be an object of named fields"));
    };
    let mut open = Vec::from_iter(entries.into_iter().map(|(key, value)| (key_of(&key), value)));
    let mut flat = BTreeMap::new();
    while let Some((path, value)) = open.pop() {
        match value {
            _ if path.len() > LONGEST_KEY => return Err(Failure::about(&path, "is too long a key")),
            Value::Map(entries) if !is_numpy(&entries) => {
                open.extend(entries.into_iter().map(|(key, value)| (format!("{path}/{}", key_of(&key)), value)));
            }
            leaf => {
                if flat.insert(short(&path).to_owned(), unwrap_scalar(leaf)).is_some() {
                    return Err(Failure::about(short(&path), "comes twice"));
                }
            }
        }
    }
    Ok(Fields::new(flat, String::new()))
}

pub fn episode(fields: &mut Fields) -> Result<Option<String>> {
    let name = fields.read("episode", "a short name", |name| text_of(name).filter(|name| name.len() <= LONGEST_KEY))?;
    Ok(name.filter(|name| !name.is_empty()))
}

fn is_goal(key: &str) -> bool {
    key.starts_with("goal") || key.starts_with("task/")
}

fn short(key: &str) -> &str {
    key.strip_prefix(OBSERVATION).unwrap_or(key)
}

/// The one of several names for a field that the request uses.
fn find<'k>(fields: &Fields, names: &'k [impl AsRef<str>]) -> Result<Option<&'k str>> {
    let mut present = names.iter().map(AsRef::as_ref).filter(|&name| fields.entries.contains_key(name));
    match (present.next(), present.next()) {
        (Some(first), Some(second)) => Err(Failure::about(first, format!("and {second} mean the same; send one"))),
        (first, _) => Ok(first),
    }
}

fn text(fields: &mut Fields, names: &[&str]) -> Result<Option<String>> {
    let read = |value: Value| text_of(value).filter(|text| text.len() <= LONGEST_TEXT);
    let must_be = format!("a string of up to {LONGEST_TEXT} bytes");
    find(fields, names)?.map_or(Ok(None), |name| fields.read(name, &must_be, read))
}

fn array(fields: &mut Fields, names: &[impl AsRef<str>]) -> Result<Option<Array>> {
    find(fields, names)?.and_then(|name| Some(Array::read(name, fields.entries.remove(name)?))).transpose()
}

impl Keys {
    /// `cameras` are names, each with whether it sees depth. `given` are cameras with the only keys that they are to have.
    pub fn new<'a>(
        cameras: impl Iterator<Item = (&'a str, bool)> + Clone,
        state_parts: Vec<(String, usize)>,
        given: &[(String, String)],
    ) -> Self {
        let depth_cameras =
            BTreeSet::from_iter(cameras.clone().filter(|camera| camera.1).map(|(name, _)| name.to_owned()));
        let keys = |camera: &str| {
            if let Some((_, key)) = given.iter().find(|(named, _)| named == camera) {
                return Vec::from_iter((!key.is_empty()).then(|| short(key).into()));
            }
            let usual: &[&str] = match camera {
                _ if depth_cameras.contains(camera) => &[camera],
                "primary" => &PRIMARY,
                "wrist" => &WRIST,
                _ => &[],
            };
            let prefixed = (!depth_cameras.contains(camera)).then(|| format!("image_{camera}"));
            let all = usual.iter().map(|&key| key.into()).chain(prefixed).chain([format!("images/{camera}")]);
            all.filter(|key| given.iter().all(|(_, taken)| short(taken) != key)).collect()
        };
        let cameras = cameras.map(|(camera, _)| (camera.into(), keys(camera))).collect();
        Self {
            cameras,
            state: if state_parts.is_empty() { &[] } else { &STATE },
            depth_cameras,
            state_parts,
            ignored: Vec::new(),
        }
    }

    /// The same, for a robot that is known to send these keys too.
    pub fn ignoring(self, keys: &[String]) -> Self {
        Self { ignored: keys.iter().map(|key| short(key).into()).collect(), ..self }
    }

    /// A camera's pictures, if one of `keys` is sent, and whether they have an axis for the frames.
    fn pictures(
        &self,
        fields: &mut Fields,
        camera: &str,
        keys: &[impl AsRef<str>],
    ) -> Result<Option<(Vec<Picture>, bool)>> {
        let read = if self.depth_cameras.contains(camera) { Array::depths } else { Array::pictures };
        array(fields, keys)?.map(read).transpose()
    }

    pub fn read(&self, mut fields: Fields) -> Result<Query> {
        let mut task = Task::default();
        task.instruction = text(&mut fields, &["prompt", "instruction"])?.filter(|text| !text.is_empty());
        let (mut images, mut has_history) = (Vec::new(), false);
        for (camera, keys) in &self.cameras {
            if let Some((pictures, has_axis)) = self.pictures(&mut fields, camera, keys)? {
                has_history |= has_axis;
                images.push((camera, pictures));
            }
            let goal = format!("goal/{camera}");
            match self.pictures(&mut fields, camera, &[&goal])? {
                Some((mut pictures, false)) => {
                    task.goals.extend(pictures.pop().map(|picture| (camera.clone(), picture)))
                }
                Some(_) => return Err(Failure::about(&goal, "must be one picture")),
                None => {}
            }
        }
        let states = self.states(&mut fields)?;
        let lengths = || images.iter().map(|(_, pictures)| pictures.len()).chain(states.iter().map(Vec::len));
        let mut frames = vec![Observation::default(); lengths().max().unwrap_or(1)];
        if lengths().any(|length| length != frames.len()) {
            return Err(Failure::invalid("the pictures and the state must all have the same number of frames"));
        }
        for (camera, pictures) in images {
            for (frame, picture) in frames.iter_mut().zip(pictures) {
                frame.images.insert(camera.clone(), picture);
            }
        }
        for part in states {
            frames.iter_mut().zip(part).for_each(|(frame, numbers)| frame.proprio.extend(numbers));
        }
        self.mask(&mut fields, &mut frames)?;

        let (dataset, episode) = (text(&mut fields, &["dataset", "unnorm_key"])?, episode(&mut fields)?);
        let bits = |seed| integer_of(&seed).or(integer_of(&seed).map(i64::cast_unsigned));
        let (seed, reset) = (fields.read("seed", "a whole number of 64 bits", bits)?, fields.flag("reset")?);
        fields.entries.retain(|key, _| !self.ignored.contains(key));
        let unused = Vec::from_iter(fields.entries.keys().take(LISTED_KEYS).map(|key| quoted(key))).join(", ");
        self.check_cameras(fields, &frames[0], &unused)?;
        Ok(Query { has_history: has_history || frames.len() > 1, frames, task, dataset, episode, seed, reset, unused })
    }

    /// Applies the masks of whole frames, and those of single cameras.
    fn mask(&self, fields: &mut Fields, frames: &mut [Observation]) -> Result<()> {
        let count = frames.len();
        let mut padding = |names: &[String]| -> Result<Vec<usize>> {
            let mask = array(fields, names)?.map_or(Ok(Vec::new()), |array| array.mask(count))?;
            Ok((0..mask.len()).filter(|&index| !mask[index]).collect())
        };
        padding(&FRAME_MASK.map(String::from))?.into_iter().for_each(|index| frames[index].is_padding = true);
        for (camera, keys) in &self.cameras {
            for index in padding(&Vec::from_iter(keys.iter().map(|key| format!("pad_mask_dict/{key}"))))? {
                frames[index].masked.insert(camera.clone());
            }
        }
        Ok(())
    }

    /// A picture among the `left` fields was likely meant for a camera that got none, and the policy would act blind.
    fn check_cameras(&self, left: Fields, frame: &Observation, unused: &str) -> Result<()> {
        let mut blind =
            self.cameras.iter().filter(|(camera, keys)| !keys.is_empty() && !frame.images.contains_key(*camera));
        let mut strays = left.entries.into_iter().filter_map(|(key, value)| is_picture(value).then_some(key));
        let Some((camera, keys)) = blind.next() else {
            return strays.find(|key| is_goal(key)).map_or(Ok(()), |key| Err(self.unknown_goal(&key)));
        };
        let (wanted, flag) = (keys.join(", "), |key: &str| setting("camera").to(format!("{camera}={key}")));
        if frame.images.is_empty() {
            let sent = if unused.is_empty() { "no other key" } else { unused };
            let remedy = message!("send one of {wanted}, or name its key with {}", flag("KEY"));
            return Err(Failure::invalid(message!("the request has no picture, and {sent}; {}", remedy)));
        }
        match strays.next().as_deref().map(quoted) {
            None => Ok(()),
            Some(key) if is_goal(&key) => Err(self.unknown_goal(&key)),
            Some(key) => Err(Failure::invalid(message!(
                "{key} is a picture that no camera reads, and the camera {camera} has none; send it as one of {wanted}, \
                 or use {}, or {} if the robot lacks that camera",
                flag(&key),
                flag("")
            ))),
        }
    }

    fn unknown_goal(&self, key: &str) -> Failure {
        let known = Vec::from_iter(self.cameras.keys().map(|camera| format!("goal/{camera}"))).join(" or ");
        Failure::about(key, format!("is a goal picture that no camera reads; send it as {known}"))
    }

    /// The parts of the state, each with a row for every frame.
    fn states(&self, fields: &mut Fields) -> Result<Vec<Vec<Vec<f32>>>> {
        let is_sent = |(key, _): &(String, usize)| !STATE.contains(&&**key) && fields.entries.contains_key(key);
        if self.state_parts.iter().any(is_sent) {
            let part = |(key, length): &(String, usize)| match array(fields, &[key])?.map(Array::rows).transpose()? {
                Some(rows) if rows[0].len() == *length => Ok(rows),
                _ => Err(Failure::about(key, format!("is a part of the state, and must be {length} numbers"))),
            };
            return self.state_parts.iter().map(part).collect();
        }
        let parts = match array(fields, self.state)? {
            None if !self.state.is_empty() => {
                STATE_PARTS.iter().map(|key| array(fields, &[key])).collect::<Result<_>>()?
            }
            whole => vec![whole],
        };
        parts.into_iter().flatten().map(Array::rows).collect()
    }
}
