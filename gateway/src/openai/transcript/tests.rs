use bytes::Bytes;
use model_stand_in::{Model, Reading, Server};
use serde_json::{Value, json};

use super::*;

fn ask_for(request: &Value) -> Ask {
    let (body, kind) =
        (Bytes::from(request.to_string()), request.get("prompt").map_or(Kind::Chat, |_| Kind::Completion));
    Ask::new(kind.path(), body.clone(), &Object::parse(&body).unwrap())
}

fn ability(server: Server, ask: &Ask) -> Option<Ability> {
    let (is_llama, is_completion) = (server == Server::Llama, ask.kind == Some(Kind::Completion));
    let counting = if is_llama { Counting::Timings } else { Counting::RunningUsage };
    Some(Ability { counting, can_continue: true, default_limit: (is_completion && !is_llama).then_some(16) })
}

/// Returns what the client gets if each replica in turn stops after so many events, and the last does not.
fn hand_over(model: &Model, request: &Value, cuts: &[usize]) -> (String, Tokens) {
    let (ask, mut transcript) = (ask_for(request), Transcript::default());
    for (replica, &cut) in cuts.iter().chain(&[usize::MAX]).enumerate() {
        assert!(transcript.is_unbegun() || transcript.can_continue());
        let body = transcript.begin(&ask, ability(model.server, &ask), replica > 0);
        let events = model.reply(&serde_json::from_slice(&body).unwrap(), &"r".repeat(1 + replica)).unwrap();
        events.iter().take(cut).for_each(|event| transcript.read(&ask, event.as_bytes()).unwrap());
        transcript.end_of_stream(&ask, false);
        if transcript.is_done() {
            break;
        }
    }
    let body = if transcript.is_collected() { transcript.take_whole().into() } else { transcript.take_unsent() };
    (String::from_utf8(body).unwrap(), transcript.tokens())
}

fn with(mut request: Value, more: &Value) -> Value {
    request.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    request
}

#[test]
fn a_reply_is_the_same_wherever_and_however_often_it_is_handed_over() {
    let options = [
        json!({"stream": true}),
        json!({"stream": true, "max_tokens": 24, "stream_options": {"include_usage": true}}),
        json!({"max_tokens": 33}),
    ];
    for (server, more) in
        [Server::Vllm, Server::Llama].into_iter().flat_map(|server| options.iter().map(move |more| (server, more)))
    {
        let model = Model { version: "one".to_owned(), server };
        for start in [json!({"prompt": "Once"}), json!({"messages": [{"role": "user", "content": "Go on"}]})] {
            let request = with(start, more);
            let counts = model.reading(&with(request.clone(), &json!({"stream": false})), "r").usage[0];
            for cuts in (0..36).flat_map(|first| [vec![first], vec![first, 1, 2, 3], vec![3, first]]) {
                let (body, tokens) = hand_over(&model, &request, &cuts);
                let reading = Reading::of(&body);
                assert_eq!(
                    reading,
                    model.reading(&request, &reading.ids[0]),
                    "{request} on {server:?}, cut at {cuts:?}"
                );
                assert_eq!((tokens.prompt, tokens.completion), counts);
            }
        }
    }
}

#[test]
fn an_undisturbed_reply_is_what_the_server_would_have_sent_for_the_clients_own_request() {
    let messages = json!({"model": "m", "messages": [{"role": "user", "content": "Go on"}], "max_tokens": 40});
    let running = json!({"stream": true, "stream_options": {"include_usage": true, "continuous_usage_stats": true}});
    for (server, more) in [
        (Server::Vllm, json!({"stream": true})),
        (Server::Vllm, json!({"stream": true, "tools": [{}]})),
        (Server::Vllm, running),
        (Server::Vllm, json!({})),
        (Server::Llama, json!({"stream": true})),
        (Server::Llama, json!({"stream": true, "timings_per_token": true})),
        (Server::Llama, json!({})),
    ] {
        let (model, request) = (Model { version: "one".to_owned(), server }, with(messages.clone(), &more));
        let (got, wanted) = (hand_over(&model, &request, &[]).0, model.reply(&request, "r").unwrap().concat());
        let parsed = |body| serde_json::from_str::<Value>(body).unwrap_or(json!(body));
        assert_eq!(parsed(&got), parsed(&wanted), "{request} on {server:?}");
    }
}

/// A transcript that has read these deltas of a chat.
fn after(request: Value, deltas: &[Value]) -> (Ask, Transcript) {
    let ask = ask_for(&with(json!({"messages": [{"role": "user", "content": ""}], "stream": true}), &request));
    let mut transcript = Transcript::default();
    transcript.begin(&ask, ability(Server::Vllm, &ask), false);
    for (made, delta) in (1..).zip(deltas) {
        let chunk = json!({"id": "r", "choices": [{"delta": delta}], "usage": {"completion_tokens": made}});
        transcript.read(&ask, format!("data: {chunk}\n\n").as_bytes()).unwrap();
    }
    (ask, transcript)
}

#[test]
fn words_that_end_in_a_space_are_not_held_for_ever_and_the_text_to_continue_has_none() {
    let words = ["a ", "b ", "c ", "d ", "e ", "f ", "\n"].map(|text| json!({"content": text}));
    let (ask, mut transcript) = after(json!({}), &words);
    assert_eq!(transcript.text(), "a b c d e ");
    transcript.end_of_stream(&ask, false);
    assert_eq!((transcript.text(), transcript.made), ("a b c d e f", 6));
    assert_eq!(Reading::of(str::from_utf8(&transcript.take_unsent()).unwrap()).text, "a b c d e f");
}

#[test]
fn short_lines_in_a_row_are_made_again_so_that_no_line_break_is_counted_and_lost() {
    let (ask, mut transcript) = after(json!({}), &[" a", ".\n", " b\n", " c\n"].map(|text| json!({"content": text})));
    transcript.end_of_stream(&ask, false);
    assert_eq!((transcript.text(), transcript.made), (" a", 1));
}

#[test]
fn what_a_prompt_cannot_carry_is_started_again_only_while_the_client_has_none_of_it() {
    let role = json!({"role": "assistant", "content": null});
    let (_, mut unbegun) = after(json!({"n": 2}), std::slice::from_ref(&role));
    assert!(unbegun.is_unbegun() && unbegun.take_unsent().is_empty());
    for (request, delta) in [
        (json!({"n": 2}), json!({"content": "a"})),
        (json!({}), json!({"reasoning_content": "a"})),
        (json!({}), json!({"tool_calls": [{}]})),
        (json!({}), json!({"content": [{"text": "a"}]})),
    ] {
        let (ask, mut transcript) = after(request, &[role.clone(), delta]);
        transcript.end_of_stream(&ask, true);
        assert!(!transcript.is_unbegun() && !transcript.can_continue() && !transcript.is_done());
    }
}

#[test]
fn a_server_that_gives_up_has_not_finished() {
    for (data, cause) in [
        (r#"{"choices":[{"delta":{},"finish_reason":"abort"}]}"#, Break::Aborted),
        ("[DONE]", Break::Aborted),
        (r#"{"error":{"code":500}}"#, Break::Error(r#"{"code":500}"#.to_owned())),
    ] {
        let (ask, mut transcript) = after(json!({}), &[json!({"content": "a"})]);
        assert_eq!(transcript.read(&ask, format!("data: {data}\n\n").as_bytes()), Err(cause));
        transcript.end_of_stream(&ask, true);
        assert!(!transcript.is_done() && transcript.can_continue());
    }
}
