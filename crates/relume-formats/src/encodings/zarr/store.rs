//! Where an array's keys are looked up.

use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;

use relume_diagnostic::{At, Diagnostic, Result, message};
use relume_tensor::Bytes;
use serde_json::Value;

use crate::encodings::{json, ocdbt};
use crate::files::folder::FileHeader;
use crate::files::impostor;
use crate::files::map::MappedFile;
use crate::files::paths::{is_present, open_file};

#[derive(Clone, Debug)]
pub enum Store {
    /// A file for each key.
    Folder(Arc<Path>),
    /// The keys that start with this name and a slash.
    Database(Arc<ocdbt::Database>, String),
}

impl Store {
    /// What tells it from the other arrays of its tree.
    pub fn name(&self) -> &Path {
        match self {
            Self::Folder(folder) => folder,
            Self::Database(_, name) => Path::new(name),
        }
    }

    /// False if the array's folder is not there at all.
    pub fn exists(&self) -> bool {
        match self {
            Self::Folder(folder) => folder.is_dir(),
            Self::Database(..) => true,
        }
    }

    pub fn has(&self, key: &str) -> bool {
        match self {
            Self::Folder(folder) => is_present(&folder.join(key)),
            Self::Database(..) => self.value(key).is_some(),
        }
    }

    /// The size of a key's content, if there is such a key. It is an error for that to be plainly incomplete.
    pub fn size(&self, key: &str) -> Result<Option<u64>> {
        let Self::Folder(folder) = self else {
            return self.value(key).map(|value| value.check().map(|()| value.length)).transpose();
        };
        let path = folder.join(key);
        match path.metadata().map(|metadata| metadata.len()) {
            Err(error) if error.kind() == ErrorKind::NotFound && !path.is_symlink() => Ok(None),
            Ok(0) => Err(open_file(&path).err().unwrap_or_else(|| Diagnostic::at(path, impostor::EMPTY))),
            Ok(..impostor::POINTER_BYTES) if impostor::is_lfs_pointer(&FileHeader::of(&path).start) => {
                Err(Diagnostic::at(path, impostor::LFS_POINTER))
            }
            size => size.map(Some).at(&path),
        }
    }

    pub fn read(&self, key: &str) -> Result<Bytes> {
        match self {
            Self::Folder(folder) => Ok(MappedFile::open(&folder.join(key))?.bytes),
            Self::Database(..) => self.value(key).ok_or_else(|| self.error(key, "it is missing"))?.read(),
        }
    }

    pub fn read_json(&self, key: &str) -> Result<Value> {
        match self {
            Self::Folder(folder) => json::read_object(&folder.join(key)).map(Value::Object),
            Self::Database(..) => {
                let bytes = self.read(key)?;
                json::check_size(&bytes).map_err(|cause| self.error(key, cause))?;
                serde_json::from_slice(&bytes)
                    .map_err(|cause| self.error(key, format!("it is not valid JSON ({cause})")))
            }
        }
    }

    /// Names the file that holds a key, or that should list it. An empty key means the whole array.
    pub fn error(&self, key: &str, message: impl Into<Diagnostic>) -> Diagnostic {
        match self {
            Self::Folder(folder) if key.is_empty() => Diagnostic::at(folder, message),
            Self::Folder(folder) => Diagnostic::at(folder.join(key), message),
            Self::Database(database, name) => {
                let file = self.value(key).map_or(&*database.manifest, |value| &value.file);
                let key = format!("{name}/{key}");
                Diagnostic::at(file, message!("{key:?}: {}", message.into()))
            }
        }
    }

    fn value(&self, key: &str) -> Option<&ocdbt::Value> {
        let Self::Database(database, name) = self else { return None };
        database.get(&format!("{name}/{key}"))
    }
}
