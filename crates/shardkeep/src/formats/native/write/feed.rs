//! Hands arrays to a running save piece by piece, and tells when their memory is free again.

use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender};
use shardkeep_array::View;
use shardkeep_format::native::Tile;
use shardkeep_store::sync::{Condvar, Mutex};

use super::Plan;
use crate::{Error, Result};

/// Tiles go to the workers in batches of about this many bytes.
const BATCH_BYTES: usize = 2 << 20;

pub type Bytes = Arc<dyn AsRef<[u8]> + Send + Sync>;

/// A region of an array that is made of whole tiles, with its elements.
pub struct Piece {
    /// A position in the specs of the plan.
    pub spec: usize,
    pub view: View,
    pub bytes: Bytes,
    /// What this piece adds to [`Feed::wait_below`]'s count until the save is done with it.
    pub charge: usize,
}

/// The charges of the pieces that a save still needs.
#[derive(Default)]
pub struct HeldBytes {
    charged: Mutex<usize>,
    released: Condvar,
}

impl HeldBytes {
    pub fn get(&self) -> usize {
        *self.charged.lock()
    }
}

/// A piece that the save still needs.
pub(crate) struct HeldPiece {
    pub array: usize,
    pub piece: Piece,
    /// It is dropped after `piece`, so whoever hears of the release can free the memory at once.
    _charge: Option<Charge>,
}

impl AsRef<[u8]> for HeldPiece {
    fn as_ref(&self) -> &[u8] {
        (*self.piece.bytes).as_ref()
    }
}

struct Charge {
    bytes: usize,
    held_bytes: Arc<HeldBytes>,
}

impl Charge {
    fn new(bytes: usize, held_bytes: &Arc<HeldBytes>) -> Self {
        *held_bytes.charged.lock() += bytes;
        Self { bytes, held_bytes: Arc::clone(held_bytes) }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        *self.held_bytes.charged.lock() -= self.bytes;
        self.held_bytes.released.notify_all();
    }
}

pub(crate) type Batch = Vec<(Arc<HeldPiece>, Tile)>;

/// The caller's end. Dropping it says that no more pieces will come.
pub struct Feed {
    plan: Arc<Plan>,
    batches: Sender<Batch>,
    held_bytes: Arc<HeldBytes>,
}

/// The pipeline's end. Dropping it lets go of every piece.
pub struct Intake {
    pub(crate) plan: Arc<Plan>,
    pub(crate) batches: Receiver<Batch>,
}

pub fn feed(plan: Arc<Plan>) -> (Feed, Intake) {
    let (sender, receiver) = crossbeam_channel::unbounded();
    let feed = Feed { plan: Arc::clone(&plan), batches: sender, held_bytes: Arc::default() };
    (feed, Intake { plan, batches: receiver })
}

impl Feed {
    /// Queues the tiles of `pieces` without waiting. Returns whether the save is still running.
    pub fn push(&self, pieces: impl IntoIterator<Item = Piece>) -> Result<bool> {
        let mut batch = Batch::new();
        let mut batch_bytes = 0;
        for piece in pieces {
            let (array, tiles) = self.tiles(&piece)?;
            let item_size = piece.view.dtype().size();
            let _charge = (piece.charge > 0).then(|| Charge::new(piece.charge, &self.held_bytes));
            let held = Arc::new(HeldPiece { array, piece, _charge });
            for tile in tiles {
                batch_bytes += tile.region.len() * item_size;
                batch.push((Arc::clone(&held), tile));
                if batch_bytes >= BATCH_BYTES {
                    batch_bytes = 0;
                    if self.batches.send(std::mem::take(&mut batch)).is_err() {
                        return Ok(false);
                    }
                }
            }
        }
        Ok(self.batches.send(batch).is_ok())
    }

    fn tiles(&self, piece: &Piece) -> Result<(usize, Vec<Tile>)> {
        let view = &piece.view;
        let region = piece.view.region();
        let array = self.plan.position(piece.spec).filter(|&array| {
            let info = &self.plan.manifest.arrays[array].info;
            let has_bytes = view.span() <= (*piece.bytes).as_ref().len();
            has_bytes && view.dtype() == info.dtype && info.region().contains(region)
        });
        (array.map(|array| (array, self.plan.tiles(array, region))))
            .filter(|(_, tiles)| tiles.iter().all(|tile| region.contains(&tile.region)))
            .ok_or_else(|| Error::mismatch(format!("the piece {region} does not fit its array")))
    }

    /// A count that goes on after the feed has ended.
    pub fn held_bytes(&self) -> Arc<HeldBytes> {
        Arc::clone(&self.held_bytes)
    }

    /// Waits up to `timeout` for the charges of the pieces still held to fall to `limit`.
    pub fn wait_below(&self, limit: usize, timeout: Duration) -> bool {
        let HeldBytes { charged, released } = &*self.held_bytes;
        *released.wait_while(charged.lock(), timeout, |charged| *charged > limit) <= limit
    }
}
