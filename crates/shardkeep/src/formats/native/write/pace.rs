//! How `Compression::Auto` chooses its effort: by whether the storage or the CPU is behind.

use std::time::Duration;

use super::encode::{Compression, Effort};

/// After this many buffers in a row have found the storage idle, even the window codec is a loss.
const IDLE_BUFFERS: u32 = 8;
/// On ordinary floats, entropy coding saves a twentieth more than the window codec, and adds about
/// 0.5 ns a byte to every load. That pays only where a core waits twenty times as long for storage.
const SLOW_NANOS_PER_BYTE: u128 = 10;
/// Counted as written without a wait, so that one early stall does not pass for slow storage.
const HEAD_START: u64 = 8 << 20;

/// What a worker finds when it hands over a full buffer.
pub(super) struct Handover {
    /// Whether other buffers are waiting for a writer.
    pub is_queued: bool,
    /// Whether no write is under way, though tiles are waiting for a worker.
    pub is_starved: bool,
    pub bytes: u64,
}

/// What one worker has seen of the storage.
#[derive(Default)]
pub(super) struct Pace {
    is_queued: bool,
    /// Buffers in a row that found the storage starved.
    starved: u32,
    bytes: u64,
    waited: Duration,
}

impl Pace {
    pub fn note_handover(&mut self, handover: &Handover) {
        self.is_queued = handover.is_queued;
        self.starved = if handover.is_starved { self.starved.saturating_add(1) } else { 0 };
        self.bytes += handover.bytes;
    }

    /// The worker has waited this long for an empty buffer.
    pub fn note_wait(&mut self, waited: Duration) {
        self.waited += waited;
    }

    pub fn effort(&self, compression: Compression) -> Effort {
        let bytes = u128::from(self.bytes + HEAD_START);
        match compression {
            Compression::None => Effort::None,
            Compression::Float => Effort::Full,
            Compression::Auto if self.starved >= IDLE_BUFFERS => Effort::Free,
            Compression::Auto if self.waited.as_nanos() > SLOW_NANOS_PER_BYTE * bytes => {
                Effort::Full
            }
            Compression::Auto if self.is_queued => Effort::Selective,
            Compression::Auto => Effort::Fast,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_effort_rises_as_the_storage_falls_behind() {
        let effort = |is_queued, is_starved, millis| {
            let mut pace = Pace::default();
            for _ in 0..20 {
                pace.note_handover(&Handover { is_queued, is_starved, bytes: 4 << 20 });
                pace.note_wait(Duration::from_millis(millis));
            }
            assert_eq!(pace.effort(Compression::None), Effort::None);
            assert_eq!(pace.effort(Compression::Float), Effort::Full);
            pace.effort(Compression::Auto)
        };
        assert_eq!(effort(false, true, 0), Effort::Free);
        assert_eq!(effort(false, false, 0), Effort::Fast);
        assert_eq!(effort(true, false, 15), Effort::Selective);
        assert_eq!(effort(true, false, 100), Effort::Full);
    }
}
