//! Keeps one process's replica at the newest version of a log.
//!
//! While it keeps up, it asks only for the record after the last, and that tells it which parts to
//! read. It lists the folder whenever that record is no patch on what it has, and now and then in
//! any case, since the record may have been swept away or the folder may have started anew.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use shardkeep_format::live::FullName;
use shardkeep_store::sync::Mutex;

use super::log::Log;
use super::replica::{Arrived, Fetched, Rehearse, Replica};
use super::route::{Entry, Route, Unreadable, find_route};
use crate::folder::Folder;
use crate::read::{Reading, Source};
use crate::{Error, Result};

/// A subscriber that has not been up to date for so long may be far behind.
const LONGEST_LAG: Duration = Duration::from_secs(1);
/// Between the listings of one that is up to date. A bucket charges for them.
const LISTING_INTERVAL: Duration = Duration::from_secs(1);
const LISTING_INTERVAL_IN_BUCKET: Duration = Duration::from_secs(10);
/// A listing is no snapshot, and a sweep may remove what it shows.
const LISTINGS_BEFORE_FAILING: usize = 3;

pub struct Subscription {
    log: Log,
    cursor: Mutex<Cursor>,
    /// It is locked while a patch is applied, and never while storage is read.
    replica: Mutex<Option<Replica>>,
    fetched_bytes: AtomicU64,
}

/// What the thread that follows the log knows of it.
#[derive(Default)]
struct Cursor {
    /// What is left of the way to the position `end`.
    route: Route,
    end: u64,
    /// When `end` was last known to be the highest position. `None` after a failure.
    was_newest: Option<Instant>,
    listed: Option<Instant>,
    /// The full versions of that listing.
    fulls: Vec<FullName>,
    unreadable: Unreadable,
    /// The position of the last version that arrived.
    reached: u64,
    /// The first damage on the way to the newest version.
    damage: Option<Error>,
}

impl Subscription {
    /// It touches no storage.
    pub fn new(folder: Folder) -> Self {
        let (cursor, replica, fetched_bytes) = Default::default();
        Self { log: Log::new(folder), cursor, replica, fetched_bytes }
    }

    pub fn arrived(&self) -> Option<Arrived> {
        self.replica.lock().as_ref().map(|replica| replica.arrived)
    }

    /// The version that has arrived, as a source that never changes.
    pub fn pin(&self) -> Option<(Arrived, Source)> {
        self.replica.lock().as_ref().map(|replica| (replica.arrived, replica.source(&self.log)))
    }

    /// Bytes of patches, and of the tiles of full versions once decoded, that have been read so far.
    pub fn fetched_bytes(&self) -> u64 {
        self.fetched_bytes.load(Relaxed)
    }

    /// Goes on to a newer version if there is one, and returns whether it did. It fails if there is
    /// no way to the newest.
    pub fn advance(&self, rehearse: Rehearse<'_>, reading: &Reading<'_>) -> Result<bool> {
        let cursor = &mut *self.cursor.lock();
        let mut advanced = self.try_routes(cursor, rehearse, reading);
        if matches!(advanced, Err(Error::Corrupt(_))) && cursor.damage.is_none() {
            // A full version that was still being written when it was tried may be whole by now.
            cursor.unreadable = Unreadable::default();
            cursor.forget_route();
            advanced = self.try_routes(cursor, rehearse, reading);
        }
        if !matches!(advanced, Ok(true)) {
            cursor.unreadable = Unreadable::default();
        }
        if advanced.is_err() {
            cursor.forget_route();
        }
        match (advanced, cursor.damage.take()) {
            (Err(Error::Corrupt(_)), Some(damage)) => Err(damage),
            (Ok(true), Some(damage)) if cursor.was_newest.is_none() => {
                cursor.damage = Some(damage);
                Ok(true)
            }
            (Ok(true), Some(damage)) => {
                tracing::warn!("The subscriber has found a way around this: {damage}");
                Ok(true)
            }
            (advanced, _) => advanced,
        }
    }

    fn try_routes(
        &self,
        cursor: &mut Cursor,
        rehearse: Rehearse<'_>,
        reading: &Reading<'_>,
    ) -> Result<bool> {
        loop {
            if cursor.route.patches.is_empty() {
                self.look(cursor)?;
            }
            let has_advanced = if let Some(full) = cursor.route.full.take() {
                self.start_from(&full, cursor, rehearse, reading)?
            } else if let Some(entry) = cursor.route.patches.pop_front() {
                let patched = self.patch(&self.replica, &entry, reading);
                cursor
                    .unless_unreadable(patched, |it| it.patches.insert(entry.version.id))?
                    .is_some()
            } else {
                return Ok(false);
            };
            if has_advanced {
                cursor.reached = self.arrived().map_or(0, |arrived| arrived.position);
                return Ok(true);
            }
        }
    }

    /// Sets the cursor's route.
    fn look(&self, cursor: &mut Cursor) -> Result<()> {
        let current = self.arrived().map(|Arrived { position, id, .. }| FullName { position, id });
        let is_within = |since: Option<Instant>, most| since.is_some_and(|at| at.elapsed() < most);
        let is_bucket = self.log.folder.is_bucket();
        let interval = if is_bucket { LISTING_INTERVAL_IN_BUCKET } else { LISTING_INTERVAL };
        if is_within(cursor.was_newest, LONGEST_LAG) {
            let position = cursor.end + 1;
            match self.log.record(position).map(|found| found.map(|record| record.weights)) {
                Ok(None) if is_within(cursor.listed, interval) => {
                    cursor.was_newest = Some(Instant::now());
                    return Ok(());
                }
                Ok(Some(Some(version)))
                    if version.patch.as_ref().zip(current).is_some_and(|(p, c)| p.base == c.id) =>
                {
                    cursor.route.patches.push_back(Entry { position, version });
                    cursor.end = position;
                    return Ok(());
                }
                Ok(_) | Err(Error::Corrupt(_)) => {}
                Err(error) => return Err(error),
            }
        }
        let mut listings = 0;
        loop {
            let mut listing = self.log.list()?;
            // The cursor must not pass a record that is yet to come.
            if self.log.is_reserved(listing.end())? {
                listing.positions.pop_last();
            }
            listings += 1;
            // Ids are random, so a folder that has started anew has none of the earlier ones.
            let is_unchanged = cursor.was_newest.is_some()
                && listing.end() == cursor.end
                && listing.fulls.iter().any(|name| cursor.fulls.contains(name));
            if !is_unchanged {
                cursor.route = match find_route(&self.log, &listing, current, &cursor.unreadable) {
                    Err(Error::Corrupt(_)) if listings < LISTINGS_BEFORE_FAILING => continue,
                    route => route?,
                };
            }
            cursor.end = listing.end();
            cursor.fulls = listing.fulls;
            cursor.listed = Some(Instant::now());
            cursor.was_newest = cursor.listed;
            return Ok(());
        }
    }

    /// Builds a new replica beside the old, and takes it along the route as far as that goes.
    fn start_from(
        &self,
        full: &Entry,
        cursor: &mut Cursor,
        rehearse: Rehearse<'_>,
        reading: &Reading<'_>,
    ) -> Result<bool> {
        let (before, _) = reading.monitor.progress();
        let loaded = Replica::load(&self.log, full, rehearse, reading);
        self.fetched_bytes.fetch_add(reading.monitor.progress().0 - before, Relaxed);
        let fresh = cursor.unless_unreadable(loaded, |it| it.fulls.insert(full.version.id))?;
        let fresh = Mutex::new(fresh);
        while let Some(entry) = cursor.route.patches.pop_front() {
            let patched = self.patch(&fresh, &entry, reading);
            cursor.unless_unreadable(patched, |it| it.patches.insert(entry.version.id))?;
        }
        let is_complete = cursor.was_newest.is_some();
        match fresh.into_inner() {
            Some(fresh) if is_complete || fresh.arrived.position > cursor.reached => {
                let _old = self.replica.lock().replace(fresh);
                Ok(true)
            }
            _ => Ok(false),
        }
    }

    fn patch(
        &self,
        replica: &Mutex<Option<Replica>>,
        entry: &Entry,
        reading: &Reading<'_>,
    ) -> Result<()> {
        let tiles = replica.lock().as_ref().map(Replica::tiles).ok_or(Error::Cancelled)?;
        let fetched = Fetched::new(&self.log, entry, &tiles)?;
        self.fetched_bytes.fetch_add(fetched.size(), Relaxed);
        let mut replica = replica.lock();
        let patched =
            replica.take().map(|old| old.patched(&self.log, &fetched, reading.budget.threads));
        *replica = patched.transpose()?;
        Ok(())
    }
}

impl Cursor {
    fn forget_route(&mut self) {
        self.route = Route::default();
        self.was_newest = None;
    }

    /// `None` in place of an error that another route may get around. `avoid` then notes its cause.
    fn unless_unreadable<T>(
        &mut self,
        result: Result<T>,
        avoid: impl FnOnce(&mut Unreadable) -> bool,
    ) -> Result<Option<T>> {
        match result {
            // A full version that is still being written is no damage, nor is what a sweep removed.
            Err(Error::NotFound(_)) => {}
            Err(error @ Error::Corrupt(_)) => self.damage = self.damage.take().or(Some(error)),
            result => return result.map(Some),
        }
        avoid(&mut self.unreadable);
        self.forget_route();
        Ok(None)
    }
}
