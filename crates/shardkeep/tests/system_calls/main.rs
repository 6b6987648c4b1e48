//! Saves, deletions and conversions on a real folder, with a power cut or a failure at every system
//! call, with short reads and writes, and on file systems that lack what the store would like.
#![cfg(all(target_os = "linux", target_env = "gnu"))]
#![allow(clippy::unwrap_used, clippy::panic)]

mod calls;
mod disk;
mod events;
mod mounts;
#[path = "../support/orbax.rs"]
mod orbax;
mod scenarios;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use calls::Feature::{DirectIo, ExclusiveRename, HardLinks, Locks};
use calls::{Call, Feature, Outcome, lacking, watching};
use disk::{Cuts, Disk, Image, paths};
use scenarios::{ORBAX_SAVES, OVERWRITE, SAVE, SCENARIOS, Scenario, State, WRITERS, generation};
use shardkeep::Error;
use shardkeep::engine::store::{Features, LocalStore, ReadStore, Store};
use shardkeep::engine::{Cleanup, Location};
use tempfile::TempDir;

const FILE_SYSTEMS: [&[Feature]; 3] =
    [&[], &[ExclusiveRename], &[ExclusiveRename, HardLinks, DirectIo, Locks]];

/// The sources of conversions, and room for a scenario.
struct Bench(TempDir);

/// What one run of a scenario did.
#[derive(Default)]
struct Trace {
    calls: Vec<&'static str>,
    is_ok: bool,
    during: Cuts,
    after: Cuts,
}

impl Bench {
    fn new() -> Self {
        let bench = Self(tempfile::tempdir().unwrap());
        for number in [1, 2] {
            scenarios::save(&bench.0.path().join(number.to_string()), number, None).unwrap();
        }
        bench
    }

    fn root(&self) -> PathBuf {
        self.0.path().canonicalize().unwrap().join("root")
    }

    fn empty_root(&self) -> PathBuf {
        let _ = fs::remove_dir_all(self.root());
        fs::create_dir(self.root()).unwrap();
        self.root()
    }

    /// `judge` decides each call, by its number, and whether a sync really reaches the disk.
    fn run(
        &self,
        scenario: &Scenario,
        cuts_during: bool,
        judge: impl Fn(usize, &Call) -> (Outcome, bool) + Send + 'static,
    ) -> Trace {
        let root = self.empty_root();
        (scenario.prepare)(&root, self.0.path()).unwrap();
        let shared = Arc::new(Mutex::new((Disk::new(&root), Trace::default())));
        let recorder = Arc::clone(&shared);
        let record = move |call: &Call| {
            let (disk, trace) = &mut *recorder.lock().unwrap();
            let (outcome, reaches_disk) = judge(trace.calls.len(), call);
            trace.calls.push(call.name);
            if cuts_during {
                disk.cut(&mut trace.during);
            }
            match call.name {
                "sync" if outcome == Outcome::Done && reaches_disk => disk.sync(&call.path),
                "write" => disk.write(&call.path),
                "close" => disk.close(&call.path, outcome != Outcome::Done),
                _ => {}
            }
            outcome
        };
        let is_ok = watching(&root, record, || (scenario.act)(&root, self.0.path()).is_ok());
        let (disk, trace) = &mut *shared.lock().unwrap();
        disk.cut(&mut trace.after);
        Trace { is_ok, ..std::mem::take(trace) }
    }

    /// Which of the `allowed` states the root is in. If `is_reordered`, data may have got to the
    /// disk without the marker that explains it: that is reported as damage, and never loads.
    fn state(
        &self,
        scenario: &Scenario,
        allowed: &[State],
        is_reordered: bool,
    ) -> Result<State, String> {
        let look = |path: &&str| match generation(&self.root().join(path)) {
            Err(Error::Corrupt(why))
                if is_reordered && why.text.contains("root.shardkeep is missing") =>
            {
                Ok(None)
            }
            result => result.map_err(|error| error.to_string()),
        };
        let found = scenario.paths.iter().map(look).collect::<Result<Vec<_>, _>>()?;
        let state = allowed.iter().find(|&&state| state == found);
        state.copied().ok_or_else(|| format!("it holds {found:?}"))
    }

    /// Checks that clean-up harms nothing, and that an operation that left no trace can be repeated.
    fn recover(&self, scenario: &Scenario, state: State) -> Result<(), String> {
        let root = self.root();
        for marker in
            paths(&root).iter().filter(|path| path.extension() == Some("pending".as_ref()))
        {
            fs::File::open(marker).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
        }
        let state = if state == scenario.states[0] {
            (scenario.act)(&root, self.0.path()).map_err(|error| format!("again: {error}"))?;
            scenario.states[scenario.states.len() - 1]
        } else {
            state
        };
        for folder in scenario.paths.iter().map(|path| root.join(path)).filter(|path| path.is_dir())
        {
            let store = Location::new(folder, &Vec::new()).unwrap().folder().unwrap();
            Cleanup::plan(&store)
                .and_then(|plan| plan.run())
                .map_err(|error| format!("cleaning: {error}"))?;
        }
        self.state(scenario, &[state], false).map(drop)
    }

    fn check(&self, scenario: &Scenario, cuts: &Cuts, allowed: &[State]) -> Result<(), String> {
        let check = |image: &Image, is_reordered: bool| {
            image.restore(&self.empty_root());
            let state = self.state(scenario, allowed, is_reordered);
            let result = state.and_then(|state| match is_reordered {
                true => Ok(()),
                false => self.recover(scenario, state),
            });
            result.map_err(|why| format!("{}: {why}\n  in {:?}", scenario.name, image.listing()))
        };
        cuts.in_order.iter().try_for_each(|image| check(image, false))?;
        cuts.reordered.difference(&cuts.in_order).try_for_each(|image| check(image, true))
    }

    /// What has been reported as done must survive any cut.
    fn check_trace(&self, scenario: &Scenario, trace: &Trace) -> Result<(), String> {
        let reported = if trace.is_ok { scenario.states.len() - 1 } else { 0 };
        self.check(scenario, &trace.during, scenario.states)?;
        self.check(scenario, &trace.after, &scenario.states[reported..])
    }
}

/// Runs every scenario on each file system, and reports all that fail.
fn everywhere(
    systems: &[&[Feature]],
    test: impl Fn(&Bench, &Scenario) -> Result<(), String> + Sync,
) {
    let (bench, mut failures) = (Bench::new(), Vec::new());
    for (missing, scenario) in systems.iter().flat_map(|m| SCENARIOS.iter().map(move |s| (m, s))) {
        let failure = lacking(missing, || test(&bench, scenario)).err();
        failures.extend(failure.map(|why| format!("without {missing:?}: {why}")));
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn a_power_cut_at_any_call_leaves_the_old_or_the_new_checkpoint() {
    everywhere(&FILE_SYSTEMS, |bench, scenario| {
        let trace = bench.run(scenario, true, |_, _| (Outcome::Done, true));
        assert!(trace.is_ok && trace.during.in_order.len() > 3, "{}", scenario.name);
        bench.check_trace(scenario, &trace)
    });
}

#[test]
fn without_any_one_sync_a_power_cut_would_do_harm() {
    let bench = Bench::new();
    for scenario in [SAVE, OVERWRITE] {
        let calls = bench.run(&scenario, false, |_, _| (Outcome::Done, true)).calls;
        let syncs: Vec<_> = (0..calls.len()).filter(|&number| calls[number] == "sync").collect();
        assert!(syncs.len() >= 5);
        for lost in syncs {
            let trace =
                bench.run(&scenario, true, move |number, _| (Outcome::Done, number != lost));
            assert!(bench.check_trace(&scenario, &trace).is_err(), "call {lost} of {calls:?}");
        }
    }
}

#[test]
fn a_failure_of_any_call_leaves_the_old_or_the_new_checkpoint_through_a_power_cut() {
    everywhere(&[FILE_SYSTEMS[0], FILE_SYSTEMS[2]], |bench, scenario| {
        for at in 0.. {
            let outcome = move |number| match number == at {
                true => Outcome::Failed(libc::EIO),
                false => Outcome::Done,
            };
            let mut trace = bench.run(scenario, false, move |number, _| (outcome(number), true));
            trace.after.reordered.clear();
            let Some(call) = trace.calls.get(at) else { break };
            bench
                .check_trace(scenario, &trace)
                .map_err(|why| format!("{call} {at} failed: {why}"))?;
        }
        Ok(())
    });
}

/// These do not change a folder all at once, so only a reported success promises anything.
#[test]
fn a_writer_that_reports_success_despite_a_failed_call_has_stored_everything() {
    let bench = Bench::new();
    // Threads make their calls in any order, so the closes get a sweep of their own.
    for (scenario, only_closes) in WRITERS.iter().flat_map(|s| [(s, false), (s, true)]) {
        let is_swept = move |name: &str| !only_closes || name == "close";
        let mut failures = 0;
        for at in 0.. {
            let seen = AtomicUsize::new(0);
            let judge = move |_, call: &Call| {
                let fails = is_swept(call.name) && seen.fetch_add(1, Relaxed) == at;
                (if fails { Outcome::Failed(libc::EIO) } else { Outcome::Done }, true)
            };
            let trace = bench.run(scenario, false, judge);
            let call = trace.calls.iter().filter(|name| is_swept(name)).nth(at);
            if trace.is_ok {
                let checked = bench.check(scenario, &trace.after, &scenario.states[1..]);
                checked.unwrap_or_else(|why| panic!("{call:?} {at} failed: {why}"));
            } else {
                failures += 1;
            }
            if call.is_none() {
                assert!(trace.is_ok && failures >= 3, "{}: {failures}", scenario.name);
                break;
            }
        }
    }
}

#[test]
fn short_and_interrupted_reads_and_writes_change_nothing() {
    // Direct I/O goes on after whole pages, and gives way after any other length.
    for unit in [4096, 777] {
        let shorten = move |number: usize, call: &Call| match call.length {
            1.. if number.is_multiple_of(3) => Outcome::Failed(libc::EINTR),
            2.. => {
                Outcome::Short((call.length / 2 / unit * unit).max(call.length.min(unit) / 2 + 1))
            }
            _ => Outcome::Done,
        };
        everywhere(&[FILE_SYSTEMS[0], FILE_SYSTEMS[2]], |bench, scenario| {
            let trace = bench.run(scenario, false, move |n, call| (shorten(n, call), true));
            assert!(trace.is_ok && trace.calls.contains(&"write"), "{}", scenario.name);
            let (mut numbers, last) = (0.., &scenario.states[scenario.states.len() - 1..]);
            let judge = move |call: &Call| shorten(numbers.next().unwrap(), call);
            watching(&bench.root(), judge, || bench.state(scenario, last, false))?;
            bench.check_trace(scenario, &trace)
        });
    }
}

/// The kernel takes 1,024 parts at most, so this read falls short by itself.
#[test]
fn a_read_into_many_parts_goes_on_where_it_fell_short() {
    let (folder, bytes) = (tempfile::tempdir().unwrap(), Vec::from_iter(0..251).repeat(50));
    let store = LocalStore::new(folder.path().to_owned(), Features::default());
    store.put("file", &bytes).unwrap();
    let mut found = vec![0; bytes.len() - 7];
    let mut parts: Vec<_> = found.chunks_mut(3).collect();
    assert!(store.open("file").unwrap().read_in_place(7, &mut parts).unwrap());
    assert_eq!(found, bytes[7..]);
}

#[test]
fn missing_features_are_really_refused() {
    let folder = tempfile::tempdir().unwrap();
    let (from, to) = (folder.path().join("a"), folder.path().join("b"));
    let file = fs::File::create(&from).unwrap();
    let attempt = |path: &Path| {
        use rustix::fs::{CWD, OFlags, RenameFlags, fcntl_setfl, renameat_with};
        let renamed = renameat_with(CWD, &from, CWD, path, RenameFlags::NOREPLACE).is_ok();
        [renamed, fs::hard_link(&from, path).is_ok(), fcntl_setfl(&file, OFlags::DIRECT).is_ok()]
    };
    assert_eq!(lacking(FILE_SYSTEMS[2], || attempt(&to)), [false; 3]);
    assert_eq!(lacking(FILE_SYSTEMS[1], || attempt(&to))[..2], [false, true]);
}

/// Without an exchange of folders, a cut can leave the old checkpoint aside until a clean-up.
#[test]
fn a_save_in_orbaxs_format_survives_a_power_cut_or_a_failure_at_any_call() {
    let bench = Bench::new();
    let check = |scenario: &Scenario, trace: &Trace, may_be_aside: bool| {
        let reported = if trace.is_ok { 1 } else { 0 };
        for (cuts, allowed) in
            [(&trace.during, scenario.states), (&trace.after, &scenario.states[reported..])]
        {
            for image in cuts.in_order.union(&cuts.reordered) {
                // A file system makes each rename durable as a whole, which `reordered` does not.
                let is_in_order = cuts.in_order.contains(image);
                image.restore(&bench.empty_root());
                if may_be_aside {
                    let run = Location::new(bench.root().join("run"), &Vec::new()).unwrap();
                    Cleanup::plan(&run.folder().unwrap()).and_then(|plan| plan.run()).unwrap();
                }
                let allowed = if is_in_order { allowed } else { &[allowed, &[&[None]]].concat() };
                let state = bench.state(scenario, allowed, false);
                state.unwrap_or_else(|why| {
                    panic!("{}: {why} in {:?}", scenario.name, image.listing())
                });
            }
        }
    };
    for (missing, scenario) in [FILE_SYSTEMS[0], FILE_SYSTEMS[2]]
        .iter()
        .flat_map(|m| ORBAX_SAVES.iter().map(move |s| (m, s)))
    {
        lacking(missing, || {
            let trace = bench.run(scenario, true, |_, _| (Outcome::Done, true));
            assert!(trace.is_ok && trace.during.in_order.len() > 3, "{}", scenario.name);
            check(scenario, &trace, !missing.is_empty());
            // The calls before the commit are the same on both kinds of file system.
            let first = if missing.is_empty() { 0 } else { trace.calls.len() - 20 };
            for at in first..trace.calls.len() {
                let outcome =
                    move |n| if n == at { Outcome::Failed(libc::EIO) } else { Outcome::Done };
                let mut trace = bench.run(scenario, false, move |n, _| (outcome(n), true));
                trace.after.reordered.clear();
                check(scenario, &trace, !missing.is_empty());
            }
        });
    }
}
