//! Which work is due, as a pure function of the records.

use crate::catalog::{Steps, of_execution};
use crate::key::Key;
use crate::step::{State, StepRecord};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Action {
    Remove,
    /// Starts a deletion that was waiting for a later step.
    Retire,
    Evict,
    Expire,
    Copy,
    Fetch,
}

impl Action {
    pub fn is_transfer(self) -> bool {
        matches!(self, Self::Copy | Self::Fetch)
    }
}

/// At most one action for each step, most urgent first. Copies go in the order of their finalization.
pub(crate) fn due(steps: &Steps, capacity: Option<i64>, now: i64) -> Vec<(Action, &Key)> {
    let action = |key, step: &StepRecord| match step.state {
        State::Deleting | State::SettingAside => Some(Action::Remove),
        _ if is_superseded(steps, key, step) => Some(Action::Retire),
        State::Reserved if !step.is_leased(now) => Some(Action::Expire),
        State::Copying => Some(Action::Copy),
        State::Evicting => Some(Action::Evict),
        State::Fetching => Some(Action::Fetch),
        _ => None,
    };
    let mut actions: Vec<_> =
        steps.iter().filter_map(|(key, step)| Some((action(key, step)?, key))).collect();
    let victims = victims(steps, capacity, now).into_iter();
    actions.extend(
        victims.filter(|key| action(key, &steps[key]).is_none()).map(|key| (Action::Evict, key)),
    );
    actions.sort_by_key(|&(action, key)| (action, steps[key].finalized));
    actions
}

/// Whether a deletion that waits for a later step may go ahead. Until then this step may be all that
/// the durable tier has of its run.
pub(crate) fn is_superseded(steps: &Steps, key: &Key, step: &StepRecord) -> bool {
    let Some(after) = step.delete_after else { return false };
    let others = || of_execution(steps, &key.execution).filter(|(other, _)| *other != key);
    let successors = || others().filter(|(key, _)| key.step >= after).map(|(_, step)| step);
    let is_safe = |step: &StepRecord| {
        (step.state == State::Durable || step.state.is_cold()) && step.error.is_none()
    };
    if !step.in_durable {
        // It need not wait for its own copy, or a slow durable tier would never catch up.
        return successors().any(|step| is_safe(step) || step.state == State::Copying);
    }
    successors().any(is_safe)
        && !others().any(|(key, step)| key.step <= after && step.state == State::Copying)
}

/// The least recently used steps that must go, and may, for the fast tier to fit its capacity.
fn victims(steps: &Steps, capacity: Option<i64>, now: i64) -> Vec<&Key> {
    let Some(capacity) = capacity else { return Vec::new() };
    let staying = steps.values().filter(|step| step.state != State::Evicting);
    let mut excess = staying.map(StepRecord::fast_bytes).sum::<i64>() - capacity;
    let is_free = |step: &StepRecord| step.state == State::Durable && !step.is_leased(now);
    let mut free: Vec<_> = steps.iter().filter(|(_, step)| is_free(step)).collect();
    free.sort_by_key(|(_, step)| step.used);
    let is_needed = |(_, step): &(&Key, &StepRecord)| {
        let is_over = excess > 0;
        excess -= step.bytes;
        is_over
    };
    free.into_iter().take_while(is_needed).map(|(key, _)| key).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn step(state: State, used: i64) -> StepRecord {
        StepRecord {
            state,
            used,
            bytes: 10,
            in_durable: state == State::Durable,
            ..StepRecord::default()
        }
    }

    fn plan(steps: &[StepRecord], capacity: Option<i64>) -> Vec<(Action, i64)> {
        let keys = (0..).map(|step| Key { execution: "run".into(), step });
        let steps = keys.zip(steps.iter().cloned()).collect();
        due(&steps, capacity, 100).into_iter().map(|(action, key)| (action, key.step)).collect()
    }

    #[test]
    fn eviction_takes_the_least_recent_of_what_is_durable_and_free() {
        let steps = [
            step(State::Damaged, 1),
            StepRecord { leased_until: 101, ..step(State::Durable, 2) },
            StepRecord { held_until: 101, ..step(State::Durable, 3) },
            step(State::Durable, 5),
            StepRecord { leased_until: 100, ..step(State::Durable, 4) },
            step(State::Evicted, 0),
        ];
        assert_eq!(plan(&steps, Some(50)), []);
        assert_eq!(plan(&steps, Some(40)), [(Action::Evict, 4)]);
        assert_eq!(plan(&steps, Some(0)), [(Action::Evict, 4), (Action::Evict, 3)]);
    }

    #[test]
    fn a_durable_step_goes_only_when_what_replaces_it_is_durable() {
        let old = || StepRecord { delete_after: Some(2), ..step(State::Durable, 0) };
        let (copying, durable) = (|| step(State::Copying, 0), || step(State::Durable, 0));
        assert_eq!(plan(&[old(), durable(), copying()], None), [(Action::Copy, 2)]);
        assert_eq!(plan(&[old(), copying(), durable()], None), [(Action::Copy, 1)]);
        assert_eq!(plan(&[old(), durable(), step(State::Damaged, 0)], None), []);
        assert_eq!(plan(&[old(), durable(), durable()], None), [(Action::Retire, 0)]);
        let rewritten = StepRecord { in_durable: true, ..copying() };
        assert_eq!(
            plan(&[old(), durable(), durable(), rewritten.clone()], None)[0].0,
            Action::Retire
        );
        assert_eq!(plan(&[old(), durable(), step(State::Damaged, 0), rewritten], None).len(), 1);
    }

    #[test]
    fn a_step_that_is_not_copied_yet_goes_only_when_what_replaces_it_is_finalized() {
        let old = || StepRecord { delete_after: Some(1), ..step(State::Copying, 0) };
        assert_eq!(plan(&[old()], None), [(Action::Copy, 0)]);
        assert_eq!(plan(&[old(), step(State::Damaged, 0)], None), [(Action::Copy, 0)]);
        assert_eq!(plan(&[old(), step(State::Copying, 0)], None)[0], (Action::Retire, 0));
    }
}
