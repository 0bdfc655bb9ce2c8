//! Secrets that the structure around them gives away, and context that is read through escapes and colours.

use super::*;

#[test]
fn a_name_is_read_through_colours_and_escapes() {
    check(&[
        ("a.log", "{ apiKey: \x1b[32m'«{b62:24}»'\x1b[39m }\napiKey: \x1b[32m'«{b62:24}»'\n"),
        ("a.log", "\x1b[34;1m\"password\"\x1b[0m\x1b[1;39m: \x1b[0m\x1b[0;32m\"«hunter22»\"\x1b[0m\n"),
        ("a.log", "\x1b[36mtoken=\x1b[0m«{b62:24}» Bearer \x1b[1m«{b62:24}»\x1b[0m\n"),
        ("a.log", "DB_\x1b[01;31m\x1b[KPASS\x1b[m\x1b[KWORD=«hunter22»\n\x1b[31m«ghp_\x1b[m{b62:36}»\n"),
        ("a.json", r#"{"out": "apiKey: \u001b[32m'«{b62:24}»'\u001b[39m"}"#),
        ("a.json", r#"{"out": "{\u0022password\u0022:\u0022«hunter22»\u0022}"}"#),
        ("a.html", r#"<div data-props="{&quot;apiKey&quot;:&quot;«{b62:24}»&quot;}">"#),
        ("a.log", "GET /login?next=%2Fcb%3Faccess_token%3D«{b62:24}»%26a%3D1 200\n"),
        ("a.log", "db=postgres%3A%2F%2Fapp%3A«hunter22»%40db.acme.io%2Fshop h=Bearer%20«{b62:24}»\n"),
        ("a.log", "\x1b[32mpassword\x1b[0m: \x1b[1mrequired\x1b[0m 100%3 &quot\n"),
    ]);
}

#[test]
fn the_item_after_a_flag() {
    check(&[
        ("a.json", r#"{"args":["-y","srv","--api-key","«{b62:24}»","--password","«swordfish»","--token","--x"]}"#),
        ("a.json", "[\n  \"srv\",\n  \"--password\",\n  \"«swordfish»\"\n]\n"),
        (
            "a.yml",
            "args:\n  - --password\n  - «swordfish»\n  - \"--api-key\"\n  - \"«abcdef12»\"\n  - --ask-pass\n  - site\n",
        ),
        ("a.yml", "args: [run, --password, «swordfish», x]\nmore: [--password=«swordfish»]\n"),
        ("a.plist", "<string>--api-key</string>\n<string>«{b62:24}»</string>"),
        ("a.xml", "<arg value=\"--password\"/>\n<arg value=\"«swordfish»\"/>"),
        ("a.sh", "run --api-key \\\n  «{b62:24}» x\n"),
        ("a.py", "run(['srv', '--token', '«{b62:24}»']); add_argument('--password', '-p')"),
    ]);
}

#[test]
fn text_beside_a_reference() {
    check(&[
        ("a.sh", "PASSWORD=${USER}:«{b62:24}»\nTOKEN=\"«{b62:24}»-$(date +%s)\"\nSECRET=${A}:«hunter22»\n"),
        ("a.yml", "password: \"{{ user }}:«{b62:20}»\"\nsecret: ${JWT:-«hunter22»}\napi_key: ${A}-suffix\n"),
        ("a.py", "api_key = f\"{user}:«{b62:24}»\""),
    ]);
}

#[test]
fn values_below_a_parent_key() {
    check(&[
        ("a.yml", "passwords:\n  - «swordfish»\n  - '«{b62:20}»'\nusers:\n  - alice\n"),
        ("a.yml", "db:\n  api_keys:\n  - «{b62:20}»\n  ids:\n  - {b62:20}\n"),
        ("a.yml", "passwords:\n  alice: «swordfish»\n  min_length: 1000\n  bob: ${BOB}\nalice: swordfish\n"),
        ("a.yml", "secrets:\n  stripe: «{b62:24}»\n  db:\n    value: «hunter22»\n    file: ./db.txt\n"),
        ("a.yml", "secrets:\n  - db_password\n  - db-login-v2\nauth:\n  tenant: {uuid:36}\n"),
        ("a.json", r#"{"tokens": ["«{b62:24}»", "«{hex:32}»"], "unseal_keys_b64": ["«{b64:44}»"], "a": ["{b62:24}"]}"#),
        ("a.json", r#"{"keys": [{"kid": "{b62:30}", "n": "{b62:60}"}], "password": ["required", "min:8"]}"#),
        ("a.toml", "[passwords]\nalice = \"«swordfish»\"\n\n[users]\nalice = \"swordfish\"\n"),
        ("a.xml", "<passwords>\n  <item>«swordfish»</item>\n</passwords><item>swordfish</item>"),
        ("a.py", "API_KEYS = [\n    '«{b62:24}»',\n    other1B2c3D4e5F6g7H8,\n]\n"),
        ("a.py", "tokens = {'root': [(r'G_FADD|G_FSUB|G_FMUL|G_FMA', Name)], 'a': ['ChecksumAlgorithm']}"),
        ("a.yml", "- name: DB_PASSWORD\n  a: b\n  value: {{ .Values.db.password }}\nsecrets:\n  - SECRET2\n"),
        ("a.sh", "API_KEYS=«{b62:24}»,«{b62:24}»\nMAX_TOKENS=4096\n"),
    ]);
}

#[test]
fn a_name_and_a_value_in_any_order() {
    check(&[
        ("a.json", r#"[{"value":"«swordfish»","name":"DB_PASSWORD"},{"value":"swordfish","name":"FISH"}]"#),
        ("a.json", r#"{"key":"api_key","type":"text","value":"«{b62:24}»"}"#),
        ("a.yml", "- value: plain\n  name: A\n- value: «swordfish»\n  name: DB_PASSWORD\n- value: plain\n"),
        ("a.xml", r#"<add value="«swordfish»" key="Password"/><add value="swordfish" key="Fish"/>"#),
        ("a.xml", r#"<Pass encoding="base64">«{b64text:16}»</Pass><string name="api_key" a="b">«{b62:24}»</string>"#),
        ("a.xml", "<setting name=\"Password\" as=\"String\">\n  <value>«swordfish»</value>\n</setting>"),
        (
            "a.xml",
            r#"<Key>Password</Key><Value Protected="True">«swordfish»</Value><a href="/password" b="c">Reset</a>"#,
        ),
    ]);
}

#[test]
fn a_value_that_a_sibling_calls_secret() {
    check(&[
        ("a.json", r#"[{"Name":"/a","Type":"SecureString","Value":"«plain»"},{"Type":"String","Value":"plain"}]"#),
        ("a.json", r#"[{"key":"a","value":"«plain»","type":"secret"},{"value":"«plain»","masked":true}]"#),
        ("a.json", r#"[{"value":"plain","sensitive":false},{"value":"plain","case_sensitive":true}]"#),
        ("a.yml", "Db:\n  Default: «plain»\n  NoEcho: true\nHost:\n  Default: plain\n"),
        ("a.tf", "variable \"a\" {\n  default   = \"«plain»\"\n  sensitive = true\n}\n"),
        ("a.tf", "output \"a\" {\n  value     = aws_db.main.address\n  sensitive = true\n}\n"),
    ]);
}

#[test]
fn terraform_state_and_plans_both_indented_and_on_one_line() {
    let state = r#"{"outputs": {"a": {"value": "«plain»", "type": "string", "sensitive": true},
        "b": {"value": {"x": ["«{b62:20}»"]}, "sensitive": true}, "host": {"value": "db.acme.io", "type": "string"}},
        "resources": [
          {"type": "random_password", "name": "db", "instances": [{"attributes": {"id": "none", "result": "«a{<b%c»"}}]},
          {"type": "random_pet", "instances": [{"attributes": {"result": "plain"}, "sensitive_attributes": []}]},
          {"type": "aws_ssm_parameter", "instances": [{"attributes": {"type": "SecureString", "value": "«plain»"}}]},
          {"type": "acme_thing", "instances": [{"attributes": {"pin": "«plain»", "zone": "plain"},
            "sensitive_attributes": [[{"type": "get_attr", "value": "pin"}]]}]},
          {"change": {"after": {"pin": "«plain»", "zone": "plain"}, "after_sensitive": {"pin": true, "tags": {}}}}]}"#;
    let state: serde_json::Value = serde_json::from_str(state).unwrap();
    let texts = [format!("{state}"), format!("{state:#}")];
    check(&[("terraform.tfstate", &texts[0]), ("terraform.tfstate.backup", &texts[1])]);
    check(&[("a.json", r#"{"pin": {"value": «123456», "sensitive": true}}"#)]);
}

#[test]
fn cookies_in_headers_jars_and_lists() {
    check(&[
        ("a.log", "Cookie: theme=dark; a=«{b62:24}»; b=\"«{hex:32}»\"\n< set-cookie: c=«s%3A{b62:24}.x»; Path=/\n"),
        (
            "a.har",
            r#"{"name":"Cookie","value":"theme=dark; a=«{b62:24}»"},{"name":"sessionid","value":"«{lower:32}»"}"#,
        ),
        ("a.har", r#""cookies":[{"name":"a","value":"«{b62:24}»","path":"/"},{"name":"theme","value":"dark"}]"#),
        ("a.json", "[{\n  \"httpOnly\": true,\n  \"name\": \"a\",\n  \"value\": \"«{b62:24}»\"\n}]"),
        ("cookies.txt", "#HttpOnly_.a.io\tTRUE\t/\tFALSE\t0\ta\t«{b62:24}»\na.io\tFALSE\t/\tTRUE\t1\ttheme\tdark\n"),
        ("a.lwp", "Set-Cookie3: a=\"«{b62:24}»\"; path=\"/\"; expires=\"2030-01-01 00:00:00Z\"\n"),
        ("a.py", "cookies = {'a': '«{b62:24}»', 'theme': 'dark'}\nh = {'Cookie': 'a=«{b62:24}»'}"),
        ("a.sh", "curl -b 'a=«{b62:24}»' x; curl --cookie \"a=«{b62:24}»\" x\n"),
        ("a.json", r#"{"sessionId": "{uuid:36}", "cookie_name": "{b62:24}"}"#),
    ]);
}

#[test]
fn a_column_under_a_telling_header() {
    check(&[
        (
            "a.csv",
            "user,password,note\nann,«swordfish»,x\n\nbo,\"«a,\"\"b c»\",\"two\nlines\"\ncy,$2b$12${b62:53},x\ndi,«plain»",
        ),
        ("a.csv", "\u{feff}Export;;\n\"User\";\"API Key\";\"Key ID\"\nann; «{b62:24}» ;{b62:24}\n"),
        ("a.csv", "user,password\nann\0\0,«swordfish»\n"),
        ("a.tsv", "password\tuser\n«swordfish»\tann\n\tbo\n"),
        ("a.csv", "Password export\n\nuser,password\nann,«swordfish»\n"),
        ("a.csv", "password\n«swordfish»\n"),
        ("a.csv", "name,text\npassword,Passwort\nhello,Hallo\napi_key,«{b62:24}»\n"),
        ("notes.md", "| user | password |\n|---|---|\n| ann | `«hunter22»` |\n| bo | ask |\n\n| a | hunter22 |\n"),
        ("a.txt", " id | token\n----+------\n  1 | «{b62:24}»\n(1 row)\n  2 | {b62:24}\n"),
        (
            "a.sql",
            "INSERT INTO u (name, password) VALUES\n('a,b1234c', '«hunter22»'), (f(1, 2), '«{b62:20}»');\n('a', 'hunter22')",
        ),
        ("a.sql", "COPY u (name, api_key) FROM stdin;\nann\t«{b62:24}»\nbo\t\\N\n\\.\n\nx\t{b62:24}\n"),
    ]);
}

#[test]
fn a_table_is_read_to_its_end_however_long() {
    for (path, start, row) in [
        ("a.csv", "user,note,password\r\n", "ann,\"a\r\nb,c\",hunter22\r\n"),
        ("a.sql", "INSERT INTO u (user, password) VALUES ", "('ann1234','hunter22'),"),
    ] {
        let text = start.to_owned() + &row.repeat(20_000);
        let spans = engine().scan(Path::new(path), text.as_bytes());
        assert!(spans.iter().all(|span| &text[span.start as usize..span.end() as usize] == "hunter22"), "{path}");
        assert_eq!(spans.len(), 20_000, "{path}");
    }
}

#[test]
fn a_file_that_is_just_a_secret() {
    check(&[
        ("secrets/db_password.txt", "«swordfish»\n"),
        ("db-password", "\u{feff}«correct horse battery»"),
        ("secrets/stripe", "«{b62:24}»\n"),
        (".api_token", "# From the console\n\"«{b62:24}»\"\n"),
        ("jwt.secret", "«{b64:42}==»\n"),
        ("app.key", "«{hex:32}»\n"),
        ("api_keys.txt", "«{b62:24}»\n«{b62:24}»\n"),
        ("secrets/db_user.txt", "postgres15\n"),
        ("secrets/app", "HOST=db1.acme\nPASSWORD=«hunter22»\n"),
        ("docs/password.md", "swordfish\n"),
        ("password.example.txt", "swordfish\n"),
        ("REVISION", "{hex:40}\n"),
    ]);
}

#[test]
fn settings_that_are_written_in_code() {
    check(&[
        (
            "app/settings/production.py",
            "DATABASES = {'PASSWORD': '«swordfish»'}\nA = env('DB_PASSWORD', default='«hunter22»')\n",
        ),
        (
            "app/build.gradle.kts",
            "storePassword = \"«swordfish»\"\nkeyPassword = getenv(\"PASSWORD\") ?: \"«hunter22»\"\n",
        ),
        ("config/environments/production.rb", "smtp = { password: '«swordfish»', token: token }\n"),
        ("knexfile.js", "password: process.env.DB_PASSWORD || '«swordfish»',\n"),
        ("aws/credentials.py", "SECRET_KEY = 'aws_secret_key'\nGRANT_REFRESH_TOKEN = 'refresh_token'\n"),
        ("tests/test_settings.py", "PASSWORD = 'swordfish'\n"),
        ("src/settings/labels.ts", "password: 'Kennwort'\n"),
    ]);
}

#[test]
fn keys_and_salts_of_any_characters() {
    let mut rng = fastrand::Rng::with_seed(1);
    let symbols: Vec<_> = (' '..='~').filter(|c| !"\\'\"".contains(*c)).collect();
    let mut lines = |form: &str, names: &[&str]| -> String {
        let mut line = |name| {
            let value: String = (0..64).map(|_| rng.choice(&symbols).unwrap()).collect();
            form.replace("NAME", name).replace("VALUE", &value)
        };
        names.repeat(50).into_iter().map(&mut line).collect()
    };
    check(&[
        (
            "wp-config.php",
            &lines("define( 'NAME',  '«VALUE»' );\n", &["AUTH_KEY", "LOGGED_IN_KEY", "SECURE_AUTH_SALT"]),
        ),
        ("vault.yml", &lines("NAME: '«VALUE»'\n", &["nonce_salt"])),
        ("wp-config.php", "define( 'AUTH_KEY', 'put your unique phrase here' );"),
    ]);
}

#[test]
fn short_glued_and_spaced_names() {
    check(&[
        ("a.ini", "smtppass = «swordfish»\npw=«swordfish»\nDBPSWD=«swordfish»\nbypass = proxy1\ncompass = north\n"),
        (
            "a.sh",
            "GH_TOK=«{b62:24}»\nAPITKN=«{b62:24}»\nCLIENT_SEC=«{b62:24}»\nTIMEOUT_SEC=3600\nJWT_ISSUER={b62:24}\n",
        ),
        ("a.yml", "PASSWORDPROD: «swordfish»\nsecretkeybase: «{hex:64}»\ndatabase: {hex:64}\nkennwort: «swordfish»\n"),
        ("a.yml", "appsec: «{b62:24}»\naccesstok: «{b62:24}»\nparsec: {b62:24}\nwallet_seed: «{hex:64}»\n"),
        ("a.txt", "Unseal Key 1: «{b64:44}»\nAPI key: «{b62:16}»\nPassword (prod): «hunter22»\nPublic key: {b62:44}\n"),
        ("a.txt", "https://a.io/v1?key=«{b62:16}»&q=1 https://«{hex:32}»:@a.io/\n"),
    ]);
}

#[test]
fn a_token_of_another_length_or_alphabet() {
    check(&[
        ("a.js", "'«ghp_{b62:30}»' '«sk-team-{b62:32}»' '«xoxb-{b62:12}-{b62:24}»' '«AIza{b62:40}»'"),
        ("a.js", "'sk-folding-cube-spinner-container' 'npm_config_user_agent_string_v2' 'ghp_{b62:12}'"),
    ]);
}

#[test]
fn a_token_that_is_glued_into_a_binary_record() {
    for token in
        ["sk-ant-api03-{b64u:90}", "eyJ{b62:30}.eyJ{b62:30}.{b62:40}", "AKIA{upper:16}", "AIza{b64u:35}", "sk-{b62:48}"]
    {
        for (start, before, after) in
            [("\0\0", "alice", "\x01"), ("\0\0", "{uuid:36}", "x\x01"), ("\x12\x05", "bob7", "\x01")]
        {
            let token = expand_with(5, token);
            let record = format!("data{start}\x03{}{token}{after}", expand(before));
            assert!(!masked(&engine(), "app.data", &record).contains(&token[10..]), "{record:?}");
        }
    }
}

#[test]
fn the_spellings_of_php_powershell_sql_and_xml() {
    check(&[
        ("a.php", "define('DB_PASSWORD', '«Winter2024»'); ['secret' => env('X', '«{b62:24}»')];"),
        ("a.php", "$env = <<<EOT\nAPI_TOKEN=«{b62:24}»\nEOT;\nf(\ntoken=currentSessionTokenOfUser2\n);"),
        ("a.ps1", "${env:DB_PASS} = '«swordfish»'\n"),
        ("a.ps1", "'«swordfish»' | ConvertTo-SecureString -AsPlainText\n"),
        ("a.sql", "GRANT ALL ON a TO b IDENTIFIED BY \"«swordfish»\";\nDECLARE @pwd NVARCHAR(50) = N'«{b62:24}»';\n"),
        ("a.sql", "INSERT INTO settings VALUES (1, 'smtp_password', '«{b62:24}»');"),
        ("a.xml", "<name>db.password</name><description>x</description><value>«swordfish»</value>"),
        ("web.xml", "<param-name>password</param-name>\n<param-value>«swordfish»</param-value>"),
        ("build.gradle.kts", "storePassword(\"«swordfish»\")\n"),
        (
            "a.yml",
            "password: !!str «swordfish»\nsecrets:\n  prod:\n    stripe: «{b62:24}»\ncredentials:\n  a: «{b62:24}»\n",
        ),
        ("a.sh", "PASSWORD=\"$USER\":«{b62:24}»\nURL=mongodb://app:${A}«{b62:24}»@db/\n"),
        ("a.json", r#"[{"name":"connect.sid","value":"«{b62:28}»"},{"name":"_app_session","value":"«{b62:28}»"}]"#),
    ]);
}

#[test]
fn a_document_that_is_quoted_in_a_string() {
    check(&[
        ("a.json", r#"{"values":"db:\n  passwords:\n    - «{b62:24}»\n  hosts:\n    - {b62:24}\n"}"#),
        ("a.json", r#"{"values":"env:\n- name: DB_PASSWORD\n  value: \"«{b62:24}»\"\n"}"#),
        ("a.json", r#"{"manifest":"kind: Secret\ndata:\n  a: «{b64text:24}»","b":"c"}"#),
        ("a.json", r#"{"values":"token: |\n  «{b62:24}»\n"}"#),
    ]);
}

#[test]
fn lines_that_end_in_a_carriage_return_alone() {
    check(&[
        ("a.yml", "a: 1\rpasswords:\r  - «swordfish»\rhosts:\r  - swordfish\r"),
        ("a.yml", "password: |\r  «swordfish»\ruser: admin\r"),
        ("a.yml", "- name: DB_PASSWORD\r  value: «swordfish»\r"),
    ]);
}
