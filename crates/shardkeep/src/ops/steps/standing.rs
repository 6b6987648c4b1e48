//! What retention must know of a step besides its root, and the deletion that heeds it.

use shardkeep_format::Hash;
use shardkeep_format::native::{Metrics, SaveId};

use super::listing::read_each;
use crate::Result;
use crate::commit::hold::is_held;
use crate::commit::metrics::{files_of, list_checkpoint, read_added};
use crate::commit::{SaveFiles, debris};
use crate::folder::Folder;
use crate::runtime::Location;

/// What a step's side files say.
pub struct Standing {
    pub added_metrics: Metrics,
    /// Changes whenever metrics are added.
    pub revision: String,
    pub is_held: bool,
}

fn revision(folder: &SaveFiles, id: SaveId) -> String {
    let names = files_of(folder, id).into_iter().map(|file| file.name.as_bytes());
    Hash::of_parts(names).to_string()
}

/// The standing of each of these saves. `None` for one that is gone, or has damaged metrics.
pub fn read_standings(steps: &[(Location, SaveId)]) -> Result<Vec<Option<Standing>>> {
    read_each(
        steps,
        |(step, _)| step,
        |store, &(_, id)| {
            let folder = list_checkpoint(store)?;
            Ok(Standing {
                added_metrics: read_added(store, &folder, id)?,
                revision: revision(&folder, id),
                is_held: is_held(store, &folder, id),
            })
        },
    )
}

/// Deletes a step that retention has let go, and returns whether it did. The step stays if it is
/// another save by now, if a reader holds it, or if it has gained metrics since it was judged.
pub fn retire_step(store: &Folder, id: SaveId, judged_revision: Option<&str>) -> Result<bool> {
    debris::delete_unless(store, id, |folder| {
        is_held(store, folder, id) || judged_revision.is_some_and(|it| it != revision(folder, id))
    })
}
