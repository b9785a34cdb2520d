//! What the hub knows of one repository.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use serde_json::Value;
use ureq::http::Uri;

use crate::cache::Cache;
use crate::error::{Failure, Outcome};
use crate::http::{Call, Client, Response, header_text};
use crate::names::{escape, is_commit, is_plain, is_sha256, stays_inside};
use crate::select::{self, Names, Want};

const MAX_LISTING: u64 = 64 << 20;

/// A file's content, as the cache names it.
#[derive(Clone)]
pub(crate) struct Blob {
    pub etag: String,
    pub size: u64,
    /// Whether the listing gave `etag` as Git's hash of it. A mirror's ETag of the same length could be anything.
    pub is_git_hash: bool,
}

impl Blob {
    pub(crate) fn has_hash(&self) -> bool {
        self.is_git_hash || is_sha256(&self.etag)
    }
}

pub(crate) struct Listing {
    pub commit: String,
    /// A file's blob is known if the hub gave it with the name.
    pub files: BTreeMap<String, Option<Blob>>,
}

impl Listing {
    pub(crate) fn names(&self) -> Names {
        self.files.keys().cloned().collect()
    }
}

pub(crate) struct Remote {
    pub client: Client,
    pub repo: String,
    /// The file that a part was last read of, and where the hub sent that request. Each of the hub's own answers
    /// counts against its rate limit.
    storage: Mutex<Option<(String, Uri)>>,
}

impl Remote {
    pub(crate) fn new(client: Client, repo: &str) -> Self {
        Self { client, repo: repo.into(), storage: Mutex::default() }
    }

    /// `None` if the server does not list repositories, as some mirrors do not.
    pub(crate) fn list(&self, revision: &str) -> Outcome<Option<Listing>> {
        let path = format!("api/models/{}/revision/{}?blobs=true", self.repo, escape(revision));
        let mut response = match self.client.call(&path, Call::Document) {
            Err(Failure::Busy(500..)) => return Ok(None),
            response => response?,
        };
        if !response.status().is_success() {
            return stated_refusal(&response, revision).map_or(Ok(None), Err);
        }
        let body = response.body_mut().with_config().limit(MAX_LISTING).read_to_vec();
        let body = body.map_err(|cause| Failure::Unreachable(cause.to_string()))?;
        Ok(serde_json::from_slice(&body).ok().as_ref().and_then(listing))
    }

    /// Stands in for [`Self::list`], by asking for each usual name.
    pub(crate) fn probe(&self, revision: &str, want: &Want, cache: &Cache) -> Outcome<Listing> {
        let mut commit: Option<String> = None;
        let mut files = BTreeMap::new();
        let mut absent = Vec::new();
        let mut exists = |name: &'static str| {
            match self.describe(commit.as_deref().unwrap_or(revision), name)? {
                Some((found_in, blob)) => {
                    commit.get_or_insert(found_in);
                    files.insert(name.to_owned(), Some(blob));
                }
                None => absent.push(name),
            }
            Ok(files.contains_key(name))
        };
        for name in select::usual_weights(want) {
            if exists(name)? {
                break;
            }
        }
        for name in select::usual_side_files(want) {
            exists(name)?;
        }
        let commit = commit.ok_or(Failure::NoModel)?;
        for name in absent {
            cache.note_absent(&commit, name);
        }
        Ok(Listing { commit, files })
    }

    /// The commit that `revision` means and the file's blob in it, or `None` if there is no such file.
    pub(crate) fn describe(&self, revision: &str, file: &str) -> Outcome<Option<(String, Blob)>> {
        let response = self.client.call(&self.file_path(revision, file), Call::Headers)?;
        if response.status() == 404 {
            return stated_refusal(&response, revision).map_or(Ok(None), Err);
        }
        if !response.status().is_success() && !response.status().is_redirection() {
            return Err(refusal(&response, revision, file));
        }
        let header = |linked, plain| header_text(&response, linked).or_else(|| header_text(&response, plain));
        let lacks = |what| Failure::bad_response(format_args!("it gives no valid {what} for {file}"));
        let commit =
            [Some(revision), header_text(&response, "x-repo-commit")].into_iter().flatten().find(|id| is_commit(id));
        let etag = header("x-linked-etag", "etag").map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
        let size = header("x-linked-size", "content-length").and_then(|size| size.parse().ok());
        let etag = etag.filter(|etag| is_plain(etag)).ok_or_else(|| lacks("ETag"))?.to_owned();
        let blob = Blob { etag, size: size.ok_or_else(|| lacks("size"))?, is_git_hash: false };
        Ok(Some((commit.ok_or_else(|| lacks("commit"))?.to_owned(), blob)))
    }

    /// The file's bytes, and the offset they start at: `from`, or 0 if the server ignores ranges.
    pub(crate) fn content(&self, commit: &str, file: &str, from: u64) -> Outcome<(Response, u64)> {
        let response = self.client.call(&self.file_path(commit, file), Call::Content { from, to: None })?;
        let range = header_text(&response, "content-range").unwrap_or_default();
        match response.status().as_u16() {
            200 => Ok((response, 0)),
            206 if range.starts_with(&format!("bytes {from}-")) => Ok((response, from)),
            206 | 416 if from > 0 => self.content(commit, file, 0),
            _ => Err(refusal(&response, commit, file)),
        }
    }

    /// A range of a file, which must not be empty.
    pub(crate) fn part(&self, commit: &str, file: &str, Range { start, end }: Range<u64>) -> Outcome<Vec<u8>> {
        let mut storage = self.storage.lock().unwrap_or_else(PoisonError::into_inner);
        let call = Call::Content { from: start, to: Some(end) };
        let response = match storage.take().filter(|(last, _)| last == file) {
            Some((_, address)) => self.client.call_at(address, call)?,
            None => self.client.call(&self.file_path(commit, file), call)?,
        };
        *storage = response.extensions().get::<Uri>().map(|address| (file.to_owned(), address.clone()));
        let range = header_text(&response, "content-range").unwrap_or_default();
        let skipped = match response.status().as_u16() {
            206 if range.starts_with(&format!("bytes {start}-")) => 0,
            // The server ignores ranges. That does for a header, which is read in a few parts that double.
            200 if start <= 4 * (end - start) => start,
            _ => return Err(refusal(&response, commit, file)),
        };
        let (mut body, mut bytes) = (response.into_body().into_reader(), vec![0; (end - start) as usize]);
        let read = io::copy(&mut (&mut body).take(skipped), &mut io::sink()).and_then(|_| body.read_exact(&mut bytes));
        read.map_err(|cause| Failure::Unreachable(cause.to_string()))?;
        // Only a body that was read to its end leaves the connection fit for the next request.
        let _ = body.read(&mut [0]);
        Ok(bytes)
    }

    fn file_path(&self, revision: &str, file: &str) -> String {
        let file: Vec<_> = file.split('/').map(escape).collect();
        format!("{}/resolve/{}/{}", self.repo, escape(revision), file.join("/"))
    }
}

fn listing(answer: &Value) -> Option<Listing> {
    let commit = answer["sha"].as_str().filter(|commit| is_commit(commit))?.to_owned();
    let blob = |file: &Value| {
        let etag = match &file["lfs"] {
            Value::Null => file["blobId"].as_str().filter(|id| is_commit(id)),
            large => large["sha256"].as_str().filter(|hash| is_sha256(hash)),
        };
        let size = file["lfs"]["size"].as_u64().or_else(|| file["size"].as_u64())?;
        Some(Blob { etag: etag?.to_owned(), size, is_git_hash: file["lfs"].is_null() })
    };
    let entry =
        |file: &Value| Some((file["rfilename"].as_str().filter(|name| stays_inside(name))?.to_owned(), blob(file)));
    Some(Listing { commit, files: answer["siblings"].as_array()?.iter().filter_map(entry).collect() })
}

/// The hub names its reason in a header. Mirrors leave it out.
fn stated_refusal(response: &Response, revision: &str) -> Option<Failure> {
    match header_text(response, "x-error-code")? {
        "RepoNotFound" => Some(Failure::NoModel),
        "GatedRepo" => Some(Failure::Gated),
        "RevisionNotFound" => {
            Some(Failure::other(format!("the model has no revision {revision:?}; give a branch, tag or commit of it")))
        }
        _ => None,
    }
}

fn refusal(response: &Response, revision: &str, file: &str) -> Failure {
    stated_refusal(response, revision).unwrap_or_else(|| match response.status().as_u16() {
        // The hub answers so for any name it does not know, lest it reveal private ones.
        401 => Failure::NoModel,
        403 => Failure::other(format!(
            "there is no such file or folder here, and the hub refuses to serve {file} (HTTP 403); check the name, and \
             that HF_TOKEN may read this model"
        )),
        status => Failure::bad_response(format_args!("HTTP {status} for {file}")),
    })
}
