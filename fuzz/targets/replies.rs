//! The gateway joins any streams without a panic, and asks the next replica in valid JSON.
//!
//! The input is a request and then each replica's stream, with a zero byte between them.
#![no_main]

use neap_fuzz::openai::{Ability, Ask, Counting, Events, Kind, Object, Transcript};

fn is_json(bytes: &[u8]) -> bool {
    serde_json::from_slice::<serde::de::IgnoredAny>(bytes).is_ok()
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut parts = input.split(|&byte| byte == 0);
    let body = parts.next().unwrap_or_default();
    let fields = Object::parse(body).unwrap_or_default();
    let kind = if fields.raw("prompt").is_some() { Kind::Completion } else { Kind::Chat };
    let ask = Ask::new(kind.path(), body.to_vec().into(), &fields);
    for counting in [Counting::RunningUsage, Counting::Timings, Counting::FinalUsage] {
        let ability = Ability { counting, can_continue: counting != Counting::FinalUsage, default_limit: Some(16) };
        let mut transcript = Transcript::default();
        for (replica, stream) in parts.clone().enumerate() {
            let sent = transcript.begin(&ask, ask.kind.map(|_| ability), replica > 0);
            assert!(is_json(&sent) || !is_json(body));
            let mut events = Events::default();
            events.extend(stream);
            while let Some(event) = events.pop().or_else(|| events.rest()) {
                if transcript.is_done() || transcript.read(&ask, &event).is_err() {
                    break;
                }
            }
            transcript.end_of_stream(&ask, replica % 2 == 1);
            if transcript.is_done() || !transcript.is_unbegun() && !transcript.can_continue() {
                break;
            }
        }
        if transcript.is_done() && transcript.is_collected() {
            assert!(is_json(transcript.take_whole().as_bytes()));
        }
    }
});
