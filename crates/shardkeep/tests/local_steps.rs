//! Three hosts save, copy, commit and repair a local step, under a fault at every operation.
#![allow(clippy::unwrap_used, clippy::panic)]

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use shardkeep::engine::array::View;
use shardkeep::engine::format::native::{DRAFT, Layout, LocalName, Notes, ROOT, SaveId};
use shardkeep::engine::format::{ArrayInfo, Hash, Role};
use shardkeep::engine::store::faulty::{FaultyStore, Outcome};
use shardkeep::engine::store::{Features, LocalStore};
use shardkeep::engine::{
    ArraySpec, Budget, Folder, Holders, LocalStep, Monitor, Piece, Plan, ReadFolder, SaveSession,
    SpreadStep, WriteOptions, held_steps, read_whole,
};
use shardkeep::{Compression, DType, Region, Result, Tree};

const HOSTS: usize = 3;
const SHARD: usize = 3000;

type Folders = Vec<Folder>;

fn values(step: u64) -> Vec<u8> {
    (0..HOSTS * SHARD).map(|i| (i % 251) as u8 ^ step as u8).collect()
}

fn name(step: u64) -> LocalName {
    LocalName { step, directory: 1, run: 2, epoch: 0, id: SaveId(Hash(step.into())) }
}

fn host_path(top: &Path, host: usize) -> PathBuf {
    top.join(host.to_string())
}

/// The operations of all hosts are numbered in one series.
fn faulty(top: &Path, judge: impl Fn(usize) -> Outcome + Send + Sync + 'static) -> Folders {
    let shared = Arc::new((AtomicUsize::new(0), judge));
    let folder = |host| {
        let (store, shared) =
            (LocalStore::new(host_path(top, host), Features::default()), shared.clone());
        Folder::new(FaultyStore::new(store, move |_, _| shared.1(shared.0.fetch_add(1, Relaxed))))
    };
    (0..HOSTS).map(folder).collect()
}

fn sound(top: &Path) -> Folders {
    faulty(top, |_| Outcome::Succeed)
}

fn on_each(folders: &Folders, step: u64) -> Vec<LocalStep> {
    folders.iter().map(|folder| LocalStep::new(folder, name(step))).collect()
}

fn source(step: &LocalStep) -> ReadFolder {
    step.store.read_only()
}

/// A session that has been fed the shard of one process.
fn fed(step: &LocalStep, process: usize) -> Result<SaveSession> {
    let shape = [HOSTS * SHARD][..].into();
    let info = ArrayInfo { shape, dtype: DType::UInt8, role: Role::Array };
    let layout = Layout { grid: [HOSTS][..].into(), holders: vec![0, 1, 2], sharding: None };
    let specs = [ArraySpec { info, layout: 0, compare: false }];
    let plan = Plan::new(&Tree::Array(0), &specs, &[layout], process as u32, HOSTS as u32)?;
    let (session, feed) = SaveSession::new(step.store.clone(), plan, Notes::default());
    let own = process * SHARD..(process + 1) * SHARD;
    let view = View::contiguous(Region::new([own.clone()]), DType::UInt8);
    let bytes = Arc::new(values(step.name.step)[own].to_vec());
    feed.push([Piece { spec: 0, view, bytes, charge: 0 }])?;
    Ok(session)
}

/// In the order that the package's rounds enforce. Each share's copy goes to the next host.
fn save(folders: &Folders, step: u64, has_committed: &mut bool) -> Result<()> {
    let (steps, monitor) = (on_each(folders, step), &Monitor::default());
    let options = WriteOptions {
        compression: Compression::None,
        base: None,
        base_is_optional: false,
        budget: Budget::new(Some(4 << 20))?,
        monitor,
    };
    let mut reports = Vec::new();
    for (process, local) in steps.iter().enumerate() {
        local.begin()?;
        reports.push(fed(local, process)?.write_share(&local.store, local.name.id, &options)?);
    }
    steps[0].put_draft(&fed(&steps[0], 0)?.root(name(step).id, &reports)?)?;
    for (host, local) in steps.iter().enumerate() {
        local.fetch_draft((host > 0).then_some(&source(&steps[0])), Duration::ZERO, monitor)?;
        let share = (host + HOSTS - 1) % HOSTS;
        local.copy_share(&local.draft()?, share as u32, &[source(&steps[share])], monitor)?;
    }
    steps.iter().try_for_each(LocalStep::publish)?;
    *has_committed = true;
    on_each(folders, step - 1).iter().try_for_each(LocalStep::remove)
}

/// Gives host 0 its two shares of step 1 again.
fn repair(folders: &Folders) -> Result<()> {
    let steps = on_each(folders, 1);
    let (local, sources) = (&steps[0], Vec::from_iter(steps.iter().map(source)));
    local.begin()?;
    local.copy_root(&sources)?;
    for share in [0, 2] {
        local.copy_share(&local.draft()?, share, &sources, &Monitor::default())?;
    }
    local.publish()
}

/// The newest step that looks whole without host `lost`. It must then read back bit for bit.
fn resumed(top: &Path, lost: Option<usize>) -> Option<u64> {
    let mut folders = sound(top);
    lost.map(|host| folders.remove(host));
    let held = Vec::from_iter(folders.iter().flat_map(|folder| held_steps(folder).unwrap()));
    [2, 1].into_iter().find(|&step| {
        let (mut root, mut holders) = (None, Holders::new());
        for held in held.iter().filter(|held| held.step.name.step == step) {
            let found = held.inspect().unwrap();
            for share in held.shares.iter().filter(|share| !found.damaged_shares.contains(share)) {
                holders.entry(*share).or_default().push(source(&held.step));
            }
            root = root.or(found.root);
        }
        let Some(root) = root.filter(|_| holders.len() == HOSTS) else { return false };
        let spread = SpreadStep::new(format!("step {step}"), root, holders, None);
        assert!(read_whole(&spread.source(), 0).unwrap() == values(step));
        assert_eq!(spread.damaged(), []);
        true
    })
}

/// Runs `attempt` on hosts that hold step 1, with each fault at each operation, until one gets to
/// its end untouched. A crash is a fault after which every operation fails.
fn at_every_operation(attempt: impl Fn(&Path, &Folders)) {
    for (outcome, crash) in
        [(Outcome::Fail, false), (Outcome::FailAfter, false), (Outcome::FailAfter, true)]
    {
        for at in 0.. {
            let top = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
            save(&sound(top.path()), 1, &mut false).unwrap();
            let count = Arc::new(AtomicUsize::new(0));
            let counted = Arc::clone(&count);
            let folders = faulty(top.path(), move |number| {
                counted.fetch_add(1, Relaxed);
                match number {
                    _ if number == at => outcome,
                    _ if number > at && crash => Outcome::Fail,
                    _ => Outcome::Succeed,
                }
            });
            attempt(top.path(), &folders);
            if count.load(Relaxed) <= at {
                assert!(at > 30, "only {at} operations");
                break;
            }
        }
    }
}

#[test]
fn a_fault_anywhere_in_a_save_leaves_a_step_that_survives_the_loss_of_any_host() {
    at_every_operation(|top, folders| {
        let mut has_committed = false;
        let _ = save(folders, 2, &mut has_committed);
        for lost in [None, Some(0), Some(1), Some(2)] {
            let found = resumed(top, lost);
            assert!(found == Some(2) || (found == Some(1) && !has_committed), "{found:?} {lost:?}");
        }
        let held = || sound(top).into_iter().flat_map(|folder| held_steps(&folder).unwrap());
        let new = Vec::from_iter(held().filter(|held| held.step.name.step == 2));
        if new.iter().any(|held| held.has_root) {
            assert_eq!(Vec::from_iter(new.iter().map(|held| held.shares.len())), [2; HOSTS]);
        }
        held().for_each(|held| held.step.plan_cleanup().unwrap().run().unwrap());
        assert!(resumed(top, None) >= Some(if has_committed { 2 } else { 1 }));
    });
}

#[test]
fn a_fault_anywhere_in_a_repair_harms_nothing_and_the_next_repair_ends_it() {
    for is_wiped in [true, false] {
        at_every_operation(|top, folders| {
            if is_wiped {
                fs::remove_dir_all(host_path(top, 0)).unwrap();
            }
            let result = repair(folders);
            assert_eq!(resumed(top, None), Some(1));
            if result.is_err() && is_wiped {
                repair(&sound(top)).unwrap();
            }
            assert!((0..HOSTS).all(|lost| resumed(top, Some(lost)) == Some(1)));
        });
    }
}

/// Another job that finds the root on the other hosts takes host 0's draft for a lost root.
#[test]
fn another_job_may_publish_a_step_at_any_moment_of_a_commit_or_a_repair() {
    let commit = |folders: &Folders| on_each(folders, 1)[0].publish();
    for attempt in [&commit as &dyn Fn(&Folders) -> Result<()>, &repair] {
        for at in 0.. {
            let top = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
            let other_job = sound(top.path());
            save(&other_job, 1, &mut false).unwrap();
            let folder = host_path(top.path(), 0).join(name(1).to_string());
            fs::rename(folder.join(ROOT), folder.join(DRAFT)).unwrap();

            let has_met = Arc::new(AtomicBool::new(false));
            let met = Arc::clone(&has_met);
            let folders = faulty(top.path(), move |number| {
                if number == at {
                    let steps = on_each(&other_job, 1);
                    steps[0].copy_root(&[source(&steps[1])]).unwrap();
                    steps[0].publish().unwrap();
                    met.store(true, Relaxed);
                }
                Outcome::Succeed
            });
            attempt(&folders).unwrap();
            assert!(folder.join(ROOT).exists());
            assert_eq!(resumed(top.path(), Some(1)), Some(1));
            if !has_met.load(Relaxed) {
                assert!(at > 3, "only {at} operations");
                break;
            }
        }
    }
}

#[test]
fn a_step_that_has_lost_its_draft_and_has_no_intact_root_is_not_published() {
    let top = tempfile::tempdir().unwrap();
    let folders = sound(top.path());
    save(&folders, 1, &mut false).unwrap();
    let root = host_path(top.path(), 0).join(name(1).to_string()).join(ROOT);
    fs::write(&root, b"damaged").unwrap();
    assert!(on_each(&folders, 1)[0].publish().is_err());
    fs::remove_file(root).unwrap();
    assert!(on_each(&folders, 1)[0].publish().is_err());
}
