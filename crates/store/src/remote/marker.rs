//! The commit, where a marker cannot be renamed.
//!
//! The root appears by one conditional PUT, which can arrive late, and which the removal of a marker
//! cannot stop. So a save and a clean-up first contend for the marker, by compare-and-swap. A save
//! seals it with the version of the root that its PUT will depend on. A clean-up revokes it, unless
//! it is sealed and the root is still of that version: then the PUT may yet arrive, and the files stay.

use std::io::{self, ErrorKind};

use bytes::Bytes;
use object_store::{GetOptions, PutMode, PutResult, UpdateVersion};

use super::failure::is_throttled;
use super::object::{Object, version_of};
use super::process::wait;
use super::retry::Retries;
use crate::{IfExists, Stop, optional};

const REVOKED: &[u8] = b"revoked\n";
/// Each lost swap is another process's progress, and a marker changes only a few times.
const MOST_SWAPS: usize = 16;
/// Tries at the root under one seal.
const MOST_THROTTLED_PUTS: usize = 4;

/// A marker's contents and version.
pub(super) type Seen = (Bytes, UpdateVersion);

/// The contents of a marker whose save replaces this version of the root, or no root.
fn seal_for(root: Option<&UpdateVersion>) -> Bytes {
    let Some(UpdateVersion { e_tag, version }) = root else { return "sealed\n".into() };
    let text = |part: &Option<String>| part.clone().unwrap_or_default();
    format!("sealed {} {}\n", text(e_tag), text(version)).into()
}

fn look_at(object: &Object) -> io::Result<Option<Seen>> {
    let found = optional(object.get(&GetOptions::default()))?;
    Ok(found.map(|(bytes, meta)| (bytes, version_of(meta))))
}

fn version(object: &Object) -> io::Result<Option<UpdateVersion>> {
    Ok(optional(object.head())?.map(version_of))
}

/// Replaces the marker's contents with what `change` makes of them, all at once. Returns whether it
/// did: not if `change` declined. `seen` saves a request if it is still true.
fn swap(
    marker: &Object,
    mut seen: Option<Seen>,
    change: impl Fn(Bytes) -> io::Result<Option<Bytes>>,
) -> io::Result<bool> {
    for _ in 0..MOST_SWAPS {
        let current = seen.take().map_or_else(|| look_at(marker), |seen| Ok(Some(seen)))?;
        let (old, version) = current.ok_or_else(gone)?;
        let Some(new) = change(old)? else { return Ok(false) };
        match marker.put(&new, &PutMode::Update(version)) {
            Err(error)
                if matches!(error.kind(), ErrorKind::AlreadyExists | ErrorKind::NotFound) => {}
            result => return result.map(|_| true),
        }
    }
    Err(io::Error::other("the server refuses writes on the condition of a version that it gave"))
}

fn gone() -> io::Error {
    io::Error::new(ErrorKind::NotFound, "another process took this save for dead, and removed it")
}

pub(super) fn touch(marker: &Object) -> io::Result<()> {
    swap(marker, None, |contents| Ok(Some(contents))).map(drop)
}

fn may_arrive(contents: &Bytes, root: &Object) -> io::Result<bool> {
    Ok(!contents.is_empty() && *contents == seal_for(version(root)?.as_ref()))
}

pub(super) fn is_sealed(marker: &Object, root: &Object) -> io::Result<bool> {
    look_at(marker)?.map_or(Ok(false), |(contents, _)| may_arrive(&contents, root))
}

/// Returns whether the marker's save can no longer commit.
pub(super) fn revoke(marker: &Object, root: &Object) -> io::Result<bool> {
    let change = |contents| Ok((!may_arrive(&contents, root)?).then_some(REVOKED.into()));
    Ok(optional(swap(marker, None, change))?.unwrap_or(true))
}

/// One save's attempts to put its root.
pub(super) struct Commit<'a> {
    pub marker: &'a Object,
    pub root: &'a Object,
    pub bytes: Bytes,
    pub if_exists: IfExists,
    /// Whether a PUT of the root may have arrived unseen, or may yet. Then the marker must stay.
    pub is_in_doubt: bool,
}

impl Commit<'_> {
    pub fn run(&mut self, mut seen: Option<Seen>) -> io::Result<()> {
        let mut expected =
            if self.if_exists == IfExists::Replace { version(self.root)? } else { None };
        let mut retries = self.root.bucket.retries();
        loop {
            let seal = seal_for(expected.as_ref());
            swap(self.marker, seen.take(), |old| match old == REVOKED {
                true => Err(gone()),
                false => Ok(Some(seal.clone())),
            })?;
            let mode = expected.clone().map_or(PutMode::Create, PutMode::Update);
            let put = self.put_root(&mut retries, &mode);
            self.is_in_doubt = retries.is_in_doubt;
            let refusal = match put {
                Ok(Some(_)) => return Ok(()),
                Ok(None) => None,
                Err(error) => Some(error),
            };
            let is_conflict = |error: &io::Error| {
                matches!(error.kind(), ErrorKind::AlreadyExists | ErrorKind::NotFound)
            };
            let current = match refusal {
                Some(error) if !is_conflict(&error) => return self.unless_arrived(error),
                _ => look_at(self.root)?,
            };
            let current = match current {
                Some((bytes, _)) if bytes == self.bytes => return Ok(()),
                current => current.map(|(_, version)| version),
            };
            if current != expected {
                // The condition of every PUT so far is false for good.
                self.is_in_doubt = false;
                retries.is_in_doubt = false;
                if self.if_exists == IfExists::Fail {
                    return Err(ErrorKind::AlreadyExists.into());
                }
            }
            if refusal.is_some() {
                wait(retries.pause(io::Error::other("other saves keep replacing it")))?;
            }
            expected = current;
        }
    }

    /// As [`Retries::attempt`], but a PUT that was throttled is sent again straight after the pause.
    /// Were the root read and the marker sealed first, those requests could use up the service's
    /// allowance every time.
    fn put_root(&self, retries: &mut Retries<'_>, mode: &PutMode) -> io::Result<Option<PutResult>> {
        for _ in 0..MOST_THROTTLED_PUTS {
            let path = &self.root.path;
            let payload = self.bytes.clone().into();
            let mode = mode.clone();
            let put =
                retries.attempt(|o| async move { o.put_opts(path, payload, mode.into()).await });
            let put = wait(put)?;
            if put.is_some() || !is_throttled(&retries.last) {
                return Ok(put);
            }
        }
        Ok(None)
    }

    fn unless_arrived(&self, error: io::Error) -> io::Result<()> {
        let found = self.is_in_doubt.then(|| Stop::briefly(|| look_at(self.root)));
        match found {
            Some(Ok(Some((bytes, _)))) if bytes == self.bytes => Ok(()),
            _ => Err(error),
        }
    }
}
