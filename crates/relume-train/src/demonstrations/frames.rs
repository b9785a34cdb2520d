//! Decoded and resized frames, in an unnamed temporary file, for random access without memory.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use relume_data::Demonstrations;
use relume_diagnostic::{At, Diagnostic, Result, message, setting};
use relume_models::policy::Image;
use relume_models::resize_picture;

pub struct FrameCache {
    data: Arc<Demonstrations>,
    cameras: Vec<Camera>,
    folder: PathBuf,
    /// A file that would outgrow this is dropped for a new one.
    capacity: u64,
    current: Mutex<Contents>,
}

/// A frame is stored as each camera's pixels, and after them a byte that says whether it had a picture.
struct Camera {
    key: String,
    size: [usize; 2],
    /// Its place in a frame.
    offset: u64,
}

#[derive(Default)]
struct Contents {
    file: Option<Arc<Mutex<File>>>,
    bytes: u64,
    episodes: HashMap<usize, Arc<Extent>>,
}

/// An episode's part of a file.
struct Extent {
    file: Arc<Mutex<File>>,
    start: u64,
    filled: OnceLock<Result<()>>,
}

/// An episode whose frames are ready.
pub struct Stored<'a> {
    cache: &'a FrameCache,
    extent: Arc<Extent>,
}

impl Camera {
    fn bytes(&self) -> usize {
        self.size[0] * self.size[1] * 3 + 1
    }
}

impl FrameCache {
    pub fn new(
        data: Arc<Demonstrations>,
        sizes: &[(String, [usize; 2])],
        folder: &Path,
        capacity: u64,
    ) -> Result<Self> {
        let mut cache = Self { data, cameras: Vec::new(), folder: folder.into(), capacity, current: Mutex::default() };
        for (name, size) in sizes {
            let Some(camera) = cache.data.cameras().iter().find(|camera| camera.name == *name) else {
                let remedy = message!("name one with {}", setting("cameras").to(format!("{name}=KEY")));
                return Err(Diagnostic::input(format!("no key of the dataset is the camera {name}")).remedy(remedy));
            };
            cache.cameras.push(Camera { key: camera.key.clone(), size: *size, offset: cache.frame_bytes() });
        }
        Ok(cache)
    }

    pub fn frame_bytes(&self) -> u64 {
        self.cameras.iter().map(|camera| camera.bytes() as u64).sum()
    }

    /// Decodes them all if they fit, and else the first, so that a fault is found before the first step.
    pub fn preload(&self, episodes: &[usize]) -> Result<()> {
        let frames: u64 = episodes.iter().map(|&episode| self.data.length(episode) as u64).sum();
        let episodes = if frames * self.frame_bytes() <= self.capacity { episodes } else { &episodes[..1] };
        let next = AtomicUsize::new(0);
        let work = || {
            while let Some(&episode) = episodes.get(next.fetch_add(1, Ordering::Relaxed))
                && self.episode(episode).is_ok()
            {}
        };
        let threads = std::thread::available_parallelism().map_or(1, usize::from).min(episodes.len());
        std::thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));
        // Each outcome is kept, so this gives the first fault whichever thread met one.
        episodes.iter().try_for_each(|&episode| self.episode(episode).map(drop))
    }

    pub fn episode(&self, episode: usize) -> Result<Stored<'_>> {
        let stored = Stored { cache: self, extent: self.reserve(episode)? };
        stored.extent.filled.get_or_init(|| stored.fill(episode)).clone()?;
        Ok(stored)
    }

    fn reserve(&self, episode: usize) -> Result<Arc<Extent>> {
        let mut current = self.current.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(extent) = current.episodes.get(&episode) {
            return Ok(extent.clone());
        }
        let bytes = self.data.length(episode) as u64 * self.frame_bytes();
        if current.bytes + bytes > self.capacity {
            *current = Contents::default();
        }
        let file = match &current.file {
            Some(file) => file.clone(),
            None => current.file.insert(Arc::new(tempfile::tempfile_in(&self.folder).at(&self.folder)?.into())).clone(),
        };
        let extent = Arc::new(Extent { file, start: current.bytes, filled: OnceLock::new() });
        current.bytes += bytes;
        current.episodes.insert(episode, extent.clone());
        Ok(extent)
    }
}

impl Stored<'_> {
    /// `[height, width, 3]`, if the step has a picture.
    pub fn read(&self, camera: usize, step: usize) -> Result<Option<Vec<u8>>> {
        let mut bytes = vec![0; self.cache.cameras[camera].bytes()];
        self.access(camera, step, |file| file.read_exact(&mut bytes))?;
        Ok((bytes.pop() == Some(1)).then_some(bytes))
    }

    fn fill(&self, episode: usize) -> Result<()> {
        let keys: Vec<_> = self.cache.cameras.iter().map(|camera| &*camera.key).collect();
        self.cache.data.decode(episode, &keys, &mut |index, step, picture| {
            let camera = &self.cache.cameras[index];
            let bytes = picture.map_or_else(
                || vec![0; camera.bytes()],
                |rgb| {
                    let image = Image { width: rgb.width() as usize, height: rgb.height() as usize, rgb: &rgb };
                    [resize_picture(image, camera.size), vec![1]].concat()
                },
            );
            self.access(index, step, |file| file.write_all(&bytes))
        })
    }

    fn access(&self, camera: usize, step: usize, act: impl FnOnce(&mut File) -> io::Result<()>) -> Result<()> {
        let place = self.extent.start + step as u64 * self.cache.frame_bytes() + self.cache.cameras[camera].offset;
        let mut file = self.extent.file.lock().unwrap_or_else(PoisonError::into_inner);
        file.seek(SeekFrom::Start(place)).and_then(|_| act(&mut file)).at(&self.cache.folder)
    }
}
