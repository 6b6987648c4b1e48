//! What the service knows of one step.

use std::time::{SystemTime, UNIX_EPOCH};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum State {
    /// It has a path in the fast tier, and may be being written.
    #[default]
    Reserved,
    /// It is complete in the fast tier, and the durable tier lacks it.
    Copying,
    /// It was finalized, but failed its checksums or vanished before it was copied.
    Damaged,
    /// It is in both tiers.
    Durable,
    Evicting,
    /// It is in the durable tier alone.
    Evicted,
    Fetching,
    Deleting,
    /// As `Deleting`, but its files stay under another name.
    SettingAside,
}

impl State {
    /// Every state, with the name by which the database and clients know it.
    pub const ALL: [(Self, &str); 9] = [
        (Self::Reserved, "reserved"),
        (Self::Copying, "copying"),
        (Self::Damaged, "damaged"),
        (Self::Durable, "durable"),
        (Self::Evicting, "evicting"),
        (Self::Evicted, "evicted"),
        (Self::Fetching, "fetching"),
        (Self::Deleting, "deleting"),
        (Self::SettingAside, "setting_aside"),
    ];

    pub fn name(self) -> &'static str {
        Self::ALL.iter().find(|(state, _)| *state == self).map_or("", |(_, name)| name)
    }

    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.iter().find(|(_, known)| *known == name).map(|(state, _)| *state)
    }

    /// Whether readers are sent to the durable tier.
    pub fn is_cold(self) -> bool {
        matches!(self, Self::Evicting | Self::Evicted | Self::Fetching)
    }

    /// Whether what it has in the fast tier is the work of an eviction or a fetch.
    pub fn is_moving(self) -> bool {
        matches!(self, Self::Evicting | Self::Fetching)
    }

    pub fn is_leaving(self) -> bool {
        matches!(self, Self::Deleting | Self::SettingAside)
    }
}

/// Times are whole seconds from 1970, so that a crowd of requests costs one write a second.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct StepRecord {
    pub state: State,
    pub bytes: i64,
    /// The fingerprint of its files in the fast tier, when they were last found complete. It is
    /// empty if they vanished.
    pub fingerprint: String,
    /// Whether the durable tier has it, or an earlier save of it.
    pub in_durable: bool,
    /// Its folder was there before its reservation, so expiry must leave the files alone.
    pub is_inherited: bool,
    /// The value of `used` when it was finalized. Zero if it never was, or was fetched since.
    pub finalized: i64,
    /// When it was last used, on a clock that ticks at each use. Zero if it never was.
    pub used: i64,
    /// The end of its readers' lease, or of its reservation.
    pub leased_until: i64,
    /// The end of its writer's lease, which also ends when the execution finalizes another step.
    pub held_until: i64,
    /// It is to be deleted once this step, or a later one, is durable.
    pub delete_after: Option<i64>,
    /// Why it is damaged, or could not be fetched.
    pub error: Option<String>,
}

impl StepRecord {
    pub fn is_leased(&self, now: i64) -> bool {
        self.leased_until.max(self.held_until) > now
    }

    /// Its bytes in the fast tier, as far as they are known.
    pub fn fast_bytes(&self) -> i64 {
        if self.state == State::Evicted || self.state.is_leaving() { 0 } else { self.bytes }
    }
}

pub(crate) fn seconds(time: SystemTime) -> i64 {
    time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs() as i64)
}

pub(crate) fn now() -> i64 {
    seconds(SystemTime::now())
}

/// The end of a term of at least `length` seconds that starts at `start`.
pub(crate) fn term(start: i64, length: u32) -> i64 {
    if length == 0 { 0 } else { start + i64::from(length) + 1 }
}
