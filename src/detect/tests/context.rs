//! Secrets known by their name or their place.

use super::*;

#[test]
fn passwords_in_yaml_ini_and_properties() {
    check(&[
        ("a.yml", "db:\n  password: «postgres» # rotate\n  user: postgres\n"),
        ("a.yml", "password: '«it''s #1»'\nDB_PASS: \"«a\\\"b c»\"\n"),
        ("a.yml", "password: «correct horse battery staple»\n"),
        ("a.yml", "password: &shared «hunter22»\nother_password: *shared\n"),
        ("a.yml", "password: |\n  «hunter22»\nuser: admin\n"),
        ("a.yml", "db: {user: app, password: «swordfish», port: 1}\n"),
        ("a.yml", "# password: «hunter22»\n# password: the one for the database\n"),
        ("a.yml", "env:\n  - name: DB_PASSWORD\n    value: «swordfish»\n  - name: HOST\n    value: db\n"),
        ("compose.yml", "environment:\n  - MYSQL_ROOT_PASSWORD=«rootroot»\n  - \"API_KEY=«abcdef12»\"\n"),
        ("compose.yml", "PASSWORD: ${DB_PASSWORD:-«hunter22»}\n"),
        (".kube/config", "user:\n  token: «{b62:24}»\n  name: {b62:24}\n"),
        ("a.ini", "[db]\npassword = «p@ss;word» ; note\n"),
        ("a.properties", "spring.datasource.password=«john.doe»\njwt.secret: «keyboardcat»\n"),
        (".npmrc", "//registry.example/:_authToken=«{uuid:36}»\n_auth=«{b64text:24}»\n"),
        ("a.yml", "storage_key: «{b64:86}==»\nproject_secret: «hunter22»\nprimary_key: id\ncache_key: {hex:40}\n"),
        ("redis.conf", "requirepass «swordfish»\n"),
        ("wg0.conf", "PrivateKey = «{b64:43}=»\nPublicKey = {b64:43}=\n"),
    ]);
}

#[test]
fn passwords_in_json_toml_xml_and_hcl() {
    check(&[
        ("a.json", r#"{"user":"app","password":"«swordfish»","client_secret": "«a b\"c»"}"#),
        ("a.json", r#"{"password": «123456», "port": 5432}"#),
        ("a.json", r#"{"body": "{\"password\":\"«swordfish»\"}"}"#),
        ("a.json", r#"{"Db": "Server=db;User Id=sa;Password=«Sword fish1»;Encrypt=true"}"#),
        ("a.json", r#"[{"key": "api_key", "value": "«abcdef12»"}]"#),
        ("a.toml", "password = '«swordfish»'\nsecret = \"\"\"«swordfish»\"\"\"\n"),
        ("a.tfvars", "db_password = \"«swordfish»\"\npassword = var.db_password\n"),
        ("a.xml", "<server><password>«swordfish»</password></server>"),
        ("web.config", r#"<add key="SmtpPassword" value="«swordfish»"/><a password="«hunter22»"/>"#),
        ("a.plist", "<key>ApiKey</key>\n<string>«{b62:20}»</string>"),
        ("wp-config.php", "define( 'DB_PASSWORD', '«swordfish»' );"),
    ]);
}

#[test]
fn masked_settings_still_parse() {
    let engine = engine();
    for value in ["1234", "123456789", r#""a\"b\\""#, r#""p@ss: #wörd""#, &expand("\"{b64:40}\"")] {
        let json = masked(&engine, "a.json", &format!("{{\"password\": {value}, \"port\": 1}}"));
        let toml = masked(&engine, "a.toml", &format!("password = {value}\nport = 1\n"));
        let yaml = masked(&engine, "a.yml", &format!("password: {value}\nport: 1\n"));
        assert!([&json, &toml, &yaml].iter().all(|text| !text.contains(value)), "{json} {toml} {yaml}");
        assert_eq!(serde_json::from_str::<serde_json::Value>(&json).unwrap()["port"], 1);
        assert_eq!(toml::from_str::<toml::Table>(&toml).unwrap()["port"].as_integer(), Some(1));
        assert_eq!(yaml_rust2::YamlLoader::load_from_str(&yaml).unwrap()[0]["port"].as_i64(), Some(1));
    }
}

#[test]
fn passwords_in_shell_logs_and_notes() {
    check(&[
        ("a.sh", "export PGPASSWORD=«swordfish»; psql\nDB_PASSWORD='«a b c d»' run\n"),
        ("a.sh", "deploy --password «swordfish» --token=«{b62:20}» --password-file x.txt\n"),
        ("a.sh", "read -s PASSWORD\necho \"Password: \"\nPASSWORD=$1\nTOKEN=$(cat token)\n"),
        ("Dockerfile", "ENV DB_PASSWORD=«swordfish»\nARG NPM_TOKEN\n"),
        ("a.log", "INFO login user=bob password=«swordfish» ok\n"),
        ("a.log", "GET /cb?access_token=«{b62:24}»&state=1 200\n"),
        ("a.log", "error: invalid password: too short\nEnter password:\n"),
        ("notes.md", "The staging password is «{b62:16}».\n**Password:** «hunter22»\n- password: «swordfish»\n"),
        ("README.md", "password = getpass()\npassword: string\nconnect(password=db_password)\nPassword: Required\n"),
    ]);
}

#[test]
fn references_and_settings_about_secrets_stay() {
    check(&[
        ("a.yml", "password: ${DB_PASSWORD}\nsecret: \"{{ vault_secret }}\"\ntoken: ${{ secrets.TOKEN }}\n"),
        ("a.yml", "password: !Ref Password\nsecret: <your secret>\napi_key: YOUR_API_KEY\npassword: $DB_PASSWORD\n"),
        ("a.yml", "password_file: /run/secrets/db\nsecretName: tls-cert\nexistingSecret: db-login\nid-token: write\n"),
        ("a.yml", "password: ENC[AES256_GCM,data:{b64:20}]\npassword: $2b$12${b62:53}\nrequire_password: true\n"),
        ("a.yml", "password:\n  min_length: 12\nsecret:\n  \"name\": \"x\"\nkey: linux-cargo-v12\n"),
        ("package.json", r#"{"parse-passwd": "^1.0.0", "registry-auth-token": "5.0.1"}"#),
        ("locales/de.json", r#"{"password": "Passwort"}"#),
        ("en.json", r#"{"password": "Password", "wrongPassword": "That did not work"}"#),
        (".env.example", "DB_PASSWORD=postgres\nAPI_KEY=«{b62:32}»\n"),
        ("a.txt", "GPG key: {hex:40}\nIt needs no password. [#1473](x)\nurn:ietf:oauth:jwk:{b62:40}\n"),
        ("docs/api.md", "connect(secret='internal')\n"),
        ("nginx.conf", "proxy_pass http://app:3000;\n"),
    ]);
}

#[test]
fn code_stays_but_for_random_strings() {
    check(&[
        ("a.py", "TOKEN = os.getenv(\"T\")\nMAX_TOKENS = 4096\nh = f\"Bearer {t}\"\nMIN = argon2id.PASSWD_MIN\n"),
        ("a.py", "password = \"password\"\nSECRET_HEADER = 'X-Api-Secret'\nkey = 'Ed25519PrivateKeyV2'\n"),
        (
            "a.js",
            "const password = a1B2c3D4e5F6g7H8, keyStr = 'ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123'",
        ),
        ("a.js", "log('password: ' + password + '!'); x = {key: '{uuid:36}', public_key: '{b62:40}'}"),
        ("a.min.js", "r=/\"/;e.password=t[0]&&n1!=2,a&&token=_0x3f2a1b9c4d5e6f7a;c?secret=a1+b2*c3:d4(e5)"),
        ("a.py", "API_KEY = os.getenv(\"API_KEY\", \"«{b62:32}»\")\npassword: str = 'S3cr' + 'x'\n"),
        ("a.rs", "const TOKEN: &str = \"«{hex:40}»\";\nlet secret = Secret::new(\"«{b62:24}»\");"),
        ("a.go", "var authToken string = `«{b62:24}»`\ndbPassword := \"«Tr0ub4dor&3»\""),
        ("a.ts", "const clientSecret =\n  '«{b64u:43}»';\nfetch('/v1?api_key=«{hex:32}»&q=1')"),
        ("a.java", "ds.setPassword(\"«{b62:14}»\"); url = \"Server=db;Uid=sa;Pwd=«hunter22»;\";"),
    ]);
}

#[test]
fn credentials_in_urls() {
    check(&[
        ("a.yml", "url: postgres://app:«postgres»@db:5432/shop\ncache: redis://:«p@ss/w0rd»@cache/0\n"),
        ("a.py", "URL = 'amqp://app:«hunter22»@mq.acme.io/'; T = 'https://user:pass@example.com'"),
        (".gitmodules", "url = https://«{hex:40}»@git.acme.io/a.git\n"),
        (
            "a.yml",
            "a: postgres://app:${PASSWORD}@db/x\nb: http://host:8080/@scope/pkg\nc: ssh://git@host.io:org/repo@v1\n",
        ),
        ("a.js", "`mysql://${user}:${password}@${host}`; 'https://{hex:32}@o1.ingest.sentry.io/1'"),
    ]);
}

#[test]
fn every_value_of_a_kubernetes_secret() {
    check(&[
        (
            "s.yml",
            "kind: Secret\nmetadata:\n  name: shop\ndata:\n  a: «YWRtaW4=»\nstringData:\n  b: \"«plain»\"\n  c: |\n    «x = 1»\n",
        ),
        ("s.yml", "data:\n  a: «YWRtaW4=»\nkind: Secret\n---\nkind: ConfigMap\ndata:\n  a: YWRtaW4=\n"),
        ("s.yml", "items:\n- data:\n    a: «YWRtaW4=»\n  kind: Secret\n- data:\n    a: YWRtaW4=\n  kind: ConfigMap\n"),
        ("s.json", "{\n  \"data\": {\n    \"a\": \"«YWRtaW4=»\"\n  },\n  \"kind\": \"Secret\"\n}\n"),
        ("s.json", r#"{"data":{"a":"«YWRtaW4=»"},"kind":"Secret","metadata":{"name":"shop"}}"#),
        ("s.yml", "kind: Secret\ndata:\n  a: {{ .Values.a | b64enc }}\n---\nkind: SecretStore\ndata:\n  a: plain\n"),
    ]);
}

#[test]
fn a_command_line_loses_its_passwords() {
    for command in
        ["login --password {}", "mysql -u root -p{} shop", "env DB_KEY={} run", "curl -u me:{} x", "7z x -p{} a"]
    {
        let masked = String::from_utf8(engine().mask(command.replace("{}", "hunter22").as_bytes())).unwrap();
        assert!(!masked.contains("hunter22"), "{masked}");
    }
    let harmless = b"find . -path x -print; mkdir -pv a; grep -r password src";
    assert_eq!(engine().mask(harmless), harmless);
}

#[test]
fn a_weak_placeholder_says_nothing_of_its_value() {
    let view = |key, value: &str| {
        masked(&Engine::new([key; 32], &[], &[]), "a.yml", &format!("password: {value}\npassword: hunter22\n"))
    };
    let text = view(1, "hunter22");
    assert_eq!(text, view(2, "letmein1"));
    assert_ne!(text.lines().next(), text.lines().nth(1));
    // In base64, a weak password looks random and is as easy to guess.
    let encoded = ["admin:hunter2222", "admin:letmein111"].map(|pair| view(1, &BASE64_STANDARD.encode(pair)));
    assert_eq!(encoded[0], encoded[1]);
}

#[test]
fn a_weak_placeholder_survives_edits_elsewhere() {
    let before = masked(&engine(), "a/app.yml", "password: hunter22\n");
    let after = masked(&engine(), "b/app.yml", "secret: swordfish\ndb:\n  password: hunter22\n");
    assert!(after.ends_with(&before), "{before} {after}");
}
