//! Any bytes survive as an argument, and none reaches a terminal as a control character.
#![no_main]

use neap_files::text_file;
use neap_protocol::codec;
use neap_spec::text::{OsText, printable};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(text) = text_file::decode(bytes) {
        assert!(!text.contains('\r'));
        let utf16: Vec<u8> = "\u{feff}".encode_utf16().chain(text.encode_utf16()).flat_map(u16::to_le_bytes).collect();
        assert_eq!(text_file::decode(&utf16), Ok(text));
    }
    let text = OsText(bytes.to_vec());
    assert_eq!(codec::decode::<OsText>(&codec::encode(&text)).unwrap(), text);
    assert_eq!(serde_json::from_str::<OsText>(&serde_json::to_string(&text).unwrap()).unwrap(), text);
    assert!(!printable(&text.lossy()).contains(char::is_control));
});
