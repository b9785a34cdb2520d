use crate::support::*;

const UPGRADE: &str = "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n\
                       Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n";

#[test]
fn all_but_the_page_and_the_health_need_the_key() {
    let server = robot(policy(), Default::default(), |options| options.api_key = Some("sesame".into()));
    for (line, headers, status) in [
        ("GET /", "", 200),
        ("GET /page.js", "", 200),
        ("GET /health", "", 200),
        ("GET /healthz", "", 200),
        ("GET /metrics", "", 401),
        ("GET /v1/models", "", 401),
        ("POST /act", "", 401),
        ("POST /reset", "", 401),
        ("GET /", UPGRADE, 401),
        ("GET /any", UPGRADE, 401),
        ("GET /v1/models", "Authorization: Bearer sesam\r\n", 401),
        ("GET /v1/models", "Authorization: Basic sesame\r\n", 401),
        ("GET /v1/models", "Authorization: Bearer sesame\r\n", 200),
        ("GET /any", &format!("{UPGRADE}Authorization: Api-Key sesame\r\n"), 101),
    ] {
        let reply = ask(&server, line, headers, "");
        assert!(reply.status == status && !reply.body.contains("sesame"), "{line} {headers}: {}", reply.head);
    }
}

#[test]
fn other_sites_and_other_names_are_turned_away() {
    let server = robot(policy(), Default::default(), |options| {
        (options.origins, options.hosts) = (vec!["https://friend.test/".into()], vec!["proxy.test".into()]);
    });
    for (headers, is_allowed) in [
        ("", true),
        ("Host: 127.0.0.1:8000\r\nOrigin: http://127.0.0.1:8000\r\n", true),
        ("Host: [::1]:8000\r\n", true),
        ("Host: Proxy.test\r\nOrigin: https://proxy.test\r\n", true),
        ("Origin: https://friend.test\r\n", true),
        ("Origin: https://friend.test.stranger.test\r\n", false),
        ("Origin: http://localhost:3000\r\n", false),
        ("Origin: null\r\n", false),
        ("Host: stranger.test\r\nOrigin: http://stranger.test\r\n", false),
        ("Host: localhost.stranger.test\r\n", false),
        ("Host: stranger.local\r\n", false),
    ] {
        let asked = [("POST /reset", "", 200), ("GET /", UPGRADE, 101), ("OPTIONS /act", "", 204)];
        for (line, more, status) in asked {
            let reply = ask(&server, line, &format!("{headers}{more}"), "");
            assert_eq!(reply.status, if is_allowed { status } else { 403 }, "{line} {headers}");
            assert_eq!(reply.head.contains("access-control-allow-origin"), is_allowed && headers.contains("friend"));
        }
    }
}
