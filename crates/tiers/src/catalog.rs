//! The records of all steps: in memory, and written through to SQLite.

use std::collections::BTreeMap;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use rusqlite::{Connection, ErrorCode, Row, params};
use shardkeep::engine::format::native::Holder;
use shardkeep::engine::format::printable;
use shardkeep::engine::{During, has_ended};
use shardkeep::{Error, Result};

use crate::key::Key;
use crate::step::{State, StepRecord, now};

const APPLICATION_ID: i32 = i32::from_be_bytes(*b"SKtr");

/// Entry `n` takes the schema from version `n` to the next. Only ever add to this list.
const MIGRATIONS: [&str; 2] = [
    "
    CREATE TABLE steps (
        execution TEXT NOT NULL, step INTEGER NOT NULL, state TEXT NOT NULL,
        bytes INTEGER NOT NULL, fingerprint TEXT NOT NULL,
        in_durable INTEGER NOT NULL, is_inherited INTEGER NOT NULL,
        finalized INTEGER NOT NULL, used INTEGER NOT NULL,
        leased_until INTEGER NOT NULL, held_until INTEGER NOT NULL,
        delete_after INTEGER, error TEXT,
        PRIMARY KEY (execution, step)
    ) WITHOUT ROWID;
    -- It has a row once the durable tier has been searched to its end.
    CREATE TABLE scanned (yes INTEGER PRIMARY KEY);
",
    "
    CREATE TABLE holds (
        execution TEXT NOT NULL, step INTEGER NOT NULL, holder TEXT NOT NULL,
        until INTEGER NOT NULL,
        PRIMARY KEY (execution, step, holder)
    ) WITHOUT ROWID;
",
];

pub(crate) type Steps = BTreeMap<Key, StepRecord>;

pub(crate) struct Catalog {
    database: Connection,
    place: String,
    steps: Steps,
    /// Readers' holds, and when each ends.
    holds: Vec<(Key, Holder, i64)>,
    clock: i64,
    is_complete: bool,
}

impl Catalog {
    pub fn open(path: &Path) -> Result<Self> {
        let path = std::path::absolute(path).during_at("find", path.display())?;
        path.parent().map_or(Ok(()), fs::create_dir_all).during_at("create", path.display())?;
        let place = printable(&path.to_string_lossy());
        let failed = |error: rusqlite::Error| match error.sqlite_error_code() {
            Some(ErrorCode::DatabaseBusy) => {
                Error::already_exists(format!("{place} is in use by another service"))
            }
            Some(ErrorCode::NotADatabase | ErrorCode::DatabaseCorrupt) => Error::corrupt(format!(
                "{place} is damaged, or is no database. Move it away, and the service will find \
                 the steps in the tiers again."
            )),
            _ => failure("open", &place, error),
        };
        // Whoever can read a database can also lock it. SQLite gives its journal the same mode, and
        // reports whatever else is wrong with the path.
        let _ = fs::File::options().write(true).create_new(true).mode(0o600).open(&path);
        let database = Connection::open(&path).map_err(failed)?;
        let (owner, version, tables) = identify(&database).map_err(failed)?;
        if owner != APPLICATION_ID && tables > 0 {
            return Err(Error::mismatch(format!("{place} is another program's database")));
        }
        if version as usize > MIGRATIONS.len() {
            return Err(Error::unsupported(format!(
                "{place} has schema version {version}, and this Shardkeep reads up to version {}. \
                 Upgrade Shardkeep to open it.",
                MIGRATIONS.len()
            )));
        }
        migrate(&database, version as usize).map_err(failed)?;
        let (steps, is_complete) = read(&database).map_err(failed)?;
        let clock = steps.values().map(|step| step.used).max().unwrap_or(0);
        let holds = read_holds(&database).map_err(failed)?;
        Ok(Self { database, place, steps, holds, clock, is_complete })
    }

    pub fn steps(&self) -> &Steps {
        &self.steps
    }

    pub fn get(&self, key: &Key) -> Option<StepRecord> {
        self.steps.get(key).cloned()
    }

    /// Makes `step` the one that was used last.
    pub fn mark_used(&mut self, step: &mut StepRecord) {
        if step.used == 0 || step.used != self.clock {
            self.clock += 1;
            step.used = self.clock;
        }
    }

    /// The record is durable on return.
    pub fn put(&mut self, key: &Key, step: StepRecord) -> Result<()> {
        if self.steps.get(key) == Some(&step) {
            return Ok(());
        }
        let values = params![
            key.execution,
            key.step,
            step.state.name(),
            step.bytes,
            step.fingerprint,
            step.in_durable,
            step.is_inherited,
            step.finalized,
            step.used,
            step.leased_until,
            step.held_until,
            step.delete_after,
            step.error,
        ];
        self.write("REPLACE INTO steps VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", values)?;
        self.steps.insert(key.clone(), step);
        Ok(())
    }

    /// Changes the record, if there is one.
    pub fn update(&mut self, key: &Key, change: impl FnOnce(&mut StepRecord)) -> Result<()> {
        let Some(mut step) = self.get(key) else { return Ok(()) };
        change(&mut step);
        self.put(key, step)
    }

    pub fn remove(&mut self, key: &Key) -> Result<()> {
        let sql = "DELETE FROM steps WHERE execution = ? AND step = ?";
        self.write(sql, params![key.execution, key.step])?;
        self.steps.remove(key);
        if self.holds.iter().any(|(held, ..)| held == key) {
            let sql = "DELETE FROM holds WHERE execution = ? AND step = ?";
            self.write(sql, params![key.execution, key.step])?;
            self.holds.retain(|(held, ..)| held != key);
        }
        Ok(())
    }

    /// Makes a reader's hold last until a time, or for `None` ends it.
    pub fn set_hold(&mut self, key: &Key, holder: Holder, until: Option<i64>) -> Result<()> {
        let values = params![key.execution, key.step, holder.to_string(), until.unwrap_or(0)];
        self.write("REPLACE INTO holds VALUES (?, ?, ?, ?)", values)?;
        self.write("DELETE FROM holds WHERE until <= ?", [now()])?;
        self.holds.retain(|(held, by, end)| (held, *by) != (key, holder) && *end > now());
        self.holds.extend(until.map(|until| (key.clone(), holder, until)));
        Ok(())
    }

    /// Whether a reader that may still be alive holds the step.
    pub fn is_held(&self, key: &Key) -> bool {
        let mut holds = self.holds.iter().filter(|(held, ..)| held == key);
        holds.any(|(_, holder, until)| *until > now() && !has_ended(holder.owner))
    }

    /// Whether the durable tier has been searched for steps that are older than the database.
    pub fn is_complete(&self) -> bool {
        self.is_complete
    }

    pub fn mark_complete(&mut self) -> Result<()> {
        self.write("INSERT OR IGNORE INTO scanned VALUES (1)", [])?;
        self.is_complete = true;
        Ok(())
    }

    fn write(&self, sql: &str, values: impl rusqlite::Params) -> Result<()> {
        let written = self.database.execute(sql, values);
        written.map(drop).map_err(|error| failure("write", &self.place, error))
    }
}

/// The steps of one execution, ascending.
pub(crate) fn of_execution<'a>(
    steps: &'a Steps,
    execution: &str,
) -> impl DoubleEndedIterator<Item = (&'a Key, &'a StepRecord)> + use<'a> {
    let key = |step| Key { execution: execution.into(), step };
    steps.range(key(0)..=key(i64::MAX))
}

fn failure(action: &str, place: &str, error: rusqlite::Error) -> Error {
    let source = io::Error::other(error.to_string());
    Error::Storage { context: format!("cannot {action} {place}"), source }
}

/// Its application id, schema version and number of tables.
fn identify(database: &Connection) -> rusqlite::Result<(i32, u32, u32)> {
    database.busy_timeout(Duration::from_secs(1))?;
    // This keeps a second service out, and spares WAL the shared memory that network mounts lack.
    database.execute_batch("PRAGMA locking_mode = EXCLUSIVE")?;
    let sql = "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema)
               FROM pragma_application_id, pragma_user_version";
    database.query_row(sql, [], |row| row.try_into())
}

fn migrate(database: &Connection, version: usize) -> rusqlite::Result<()> {
    database.execute_batch(&format!(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;
         BEGIN EXCLUSIVE; {}
         PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {}; COMMIT;",
        MIGRATIONS[version..].concat(),
        MIGRATIONS.len()
    ))
}

fn read(database: &Connection) -> rusqlite::Result<(Steps, bool)> {
    let mut query = database.prepare("SELECT * FROM steps")?;
    let steps = query.query_map([], record)?.collect::<rusqlite::Result<_>>()?;
    Ok((steps, database.query_row("SELECT count(*) FROM scanned", [], |row| row.get(0))?))
}

fn read_holds(database: &Connection) -> rusqlite::Result<Vec<(Key, Holder, i64)>> {
    let hold = |row: &Row<'_>| {
        let key = Key { execution: row.get("execution")?, step: row.get("step")? };
        let holder = Holder::parse(&row.get::<_, String>("holder")?);
        let holder = holder.ok_or(rusqlite::Error::InvalidColumnName("holder".into()))?;
        Ok((key, holder, row.get("until")?))
    };
    database.prepare("SELECT * FROM holds")?.query_map([], hold)?.collect()
}

fn record(row: &Row<'_>) -> rusqlite::Result<(Key, StepRecord)> {
    let state = State::from_name(&row.get::<_, String>("state")?);
    let step = StepRecord {
        state: state.ok_or(rusqlite::Error::InvalidColumnName("state".into()))?,
        bytes: row.get("bytes")?,
        fingerprint: row.get("fingerprint")?,
        in_durable: row.get("in_durable")?,
        is_inherited: row.get("is_inherited")?,
        finalized: row.get("finalized")?,
        used: row.get("used")?,
        leased_until: row.get("leased_until")?,
        held_until: row.get("held_until")?,
        delete_after: row.get("delete_after")?,
        error: row.get("error")?,
    };
    Ok((Key { execution: row.get("execution")?, step: row.get("step")? }, step))
}
