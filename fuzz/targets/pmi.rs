//! The PMI server gives the same replies wherever a process's bytes are cut, and only to processes that called.
//!
//! A zero byte passes the turn to the other of two processes.
#![no_main]

#[path = "../../client/src/step/pmi.rs"]
mod pmi;

use pmi::{MpiFailure, Replies, World};

fn serve(input: &[u8], piece: usize) -> Result<Replies, MpiFailure> {
    let (mut world, mut replies) = (World::new(&[0, 0], false), Replies::new());
    for (rank, bytes) in [0, 1].into_iter().cycle().zip(input.split(|&byte| byte == 0)) {
        for piece in bytes.chunks(piece) {
            replies.extend(world.receive((0, rank), piece)?);
        }
    }
    assert!(replies.iter().all(|&((node, rank), _)| node == 0 && rank < 2));
    world.receive((0, 0), &[])?;
    world.end(0, true).map(|()| replies)
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    assert_eq!(serve(input, 3), serve(input, usize::MAX));
});
