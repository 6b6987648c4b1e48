//! Byte shuffles that move the escapes among eight symbols without a branch.
//!
//! Both tables are indexed by a mask whose bit `i` is set if symbol `i` is an escape. An entry has
//! eight positions to take bytes from, of which `0x80` gives zero.

/// Moves the marked bytes to the front.
pub(super) static COLLECT: [[u8; 8]; 256] = tables().0;
/// Moves the bytes at the front to the marked places.
pub(super) static SPREAD: [[u8; 8]; 256] = tables().1;

const fn tables() -> ([[u8; 8]; 256], [[u8; 8]; 256]) {
    let mut collect = [[0x80; 8]; 256];
    let mut spread = [[0x80; 8]; 256];
    let mut mask = 0;
    while mask < 256 {
        let mut place = 0;
        let mut marked = 0;
        while place < 8 {
            if mask & (1 << place) != 0 {
                collect[mask][marked] = place as u8;
                spread[mask][place] = marked as u8;
                marked += 1;
            }
            place += 1;
        }
        mask += 1;
    }
    (collect, spread)
}
