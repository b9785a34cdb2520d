//! What a robot gives a policy, and whether that suits the policy's interface.

use std::collections::{BTreeMap, BTreeSet};

use relume_models::policy::{self, DepthImage, Image, PolicyInterface};

use crate::{Error, Picture, Result};

/// What the robot is to do: an instruction, pictures of the goal, or both.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Task {
    /// Such as "pick up the spoon".
    pub instruction: Option<String>,
    /// By camera.
    pub goals: BTreeMap<String, Picture>,
}

/// What the robot senses at one moment.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Observation {
    /// By camera, at any size.
    pub images: BTreeMap<String, Picture>,
    /// In the dataset's units, and in the order of the policy's `proprio_parts`. Empty for a policy that takes none.
    pub proprio: Vec<f32>,
    /// Whether it only fills a window that is given to [`Episode::predict`](crate::Episode::predict), and is to be
    /// ignored: a false in `timestep_pad_mask`.
    pub is_padding: bool,
    /// The cameras whose pictures are to be ignored: a false in `pad_mask_dict`.
    pub masked: BTreeSet<String>,
}

impl Task {
    pub(super) fn checked(&self, interface: &PolicyInterface) -> Result<policy::Task<'_>> {
        check_kinds(&self.goals, interface)?;
        for name in self.goals.keys() {
            if !interface.camera(name)?.takes_goal {
                return Err(Error::input(format!("the policy takes no goal image for the camera {name}")));
            }
        }
        let reads_text = interface.instruction_tokens.is_some();
        let takes_goal = interface.cameras.iter().any(|camera| camera.takes_goal);
        match self.instruction.as_deref() {
            Some(_) if !reads_text => Err(Error::input("the policy reads no instruction").remedy("leave it out")),
            None if (reads_text || takes_goal) && self.goals.is_empty() => {
                let remedy = if takes_goal { "give an instruction or a goal image" } else { "give an instruction" };
                Err(Error::input("the policy needs a task").remedy(remedy))
            }
            instruction => {
                Ok(policy::Task { instruction, goals: images(&self.goals), goal_depths: depths(&self.goals) })
            }
        }
    }
}

impl Observation {
    /// Actions are for the newest frame of a window, which must therefore show something.
    pub(super) fn checked(&self, interface: &PolicyInterface, is_newest: bool) -> Result<policy::Observation<'_>> {
        let Self { images: pictures, proprio, is_padding, masked } = self;
        if let Some(camera) = interface.cameras.first().filter(|_| pictures.is_empty()) {
            return Err(Error::input(format!("the observation has no image; give one for the camera {}", camera.name)));
        }
        check_kinds(pictures, interface)?;
        if let Some(camera) = interface.cameras.iter().find(|it| it.is_required && !pictures.contains_key(&it.name)) {
            let key = camera.key.as_ref().map(|key| format!(" ({key})")).unwrap_or_default();
            return Err(Error::input(format!("the observation has no image for the camera {}{key}", camera.name)));
        }
        masked.iter().try_for_each(|name| interface.camera(name).map(drop))?;
        if proprio.len() != interface.proprio {
            let (given, wanted) = (proprio.len(), interface.proprio);
            return Err(Error::input(format!("the policy takes {wanted} numbers of proprio, and was given {given}")));
        }
        if !proprio.iter().all(|value| value.is_finite()) {
            return Err(Error::input("the proprio holds NaN or infinity"));
        }
        let is_blind = !pictures.is_empty() && pictures.keys().all(|camera| masked.contains(camera));
        if is_newest && (*is_padding || is_blind) {
            let remedy = "give the frames oldest first, with true for a real one";
            return Err(Error::input("the newest frame is masked").remedy(remedy));
        }
        let masked = masked.iter().map(String::as_str).collect();
        Ok(policy::Observation {
            images: images(pictures),
            depths: depths(pictures),
            proprio,
            is_padding: *is_padding,
            masked,
        })
    }
}

fn check_kinds(pictures: &BTreeMap<String, Picture>, interface: &PolicyInterface) -> Result<()> {
    let kind = |is_depth| if is_depth { "depth" } else { "colours" };
    pictures.iter().try_for_each(|(name, picture)| {
        match (interface.camera(name)?.is_depth, picture.depth().is_some()) {
            (wanted, given) if wanted != given => {
                Err(Error::input(format!("the camera {name} takes {}, and was given {}", kind(wanted), kind(given))))
            }
            _ => Ok(()),
        }
    })
}

fn depths(pictures: &BTreeMap<String, Picture>) -> BTreeMap<&str, DepthImage<'_>> {
    let image = |it| Some(DepthImage { width: Picture::width(it), height: it.height(), values: it.depth()? });
    pictures.iter().filter_map(|(camera, picture)| Some((&**camera, image(picture)?))).collect()
}

fn images(pictures: &BTreeMap<String, Picture>) -> BTreeMap<&str, Image<'_>> {
    let image = |it| Image { width: Picture::width(it), height: it.height(), rgb: it.rgb() };
    pictures.iter().filter(|(_, it)| it.depth().is_none()).map(|(camera, it)| (&**camera, image(it))).collect()
}
