//! The files that give known values.

use crate::assert_masked;
use crate::common::{isolated, noise};

#[test]
fn a_secret_in_a_settings_file_is_masked_in_its_copies() {
    isolated(|shop| {
        let [first, later] = [10, 11].map(|seed| noise(seed, 28));
        shop.write("src/main/resources/application.properties", format!("payment.api-key={first}\n"));
        shop.write("src/Main.java", format!("connect(\"{first}\");\n"));
        shop.mount();
        assert_masked(shop, "src/Main.java", &first);

        shop.write("deploy/values.yaml", format!("clientSecret: {later}\n"));
        shop.write("run.txt", format!("sent {later}\n"));
        assert_masked(shop, "run.txt", &later);

        shop.inside("rm src/main/resources/application.properties").ok();
        shop.remount();
        assert_masked(shop, "src/Main.java", &first);
    });
}

#[test]
fn the_agents_own_settings_and_test_data_give_no_known_value() {
    isolated(|shop| {
        let [own, fixture] = [12, 13].map(|seed| noise(seed, 28));
        shop.write("tests/fixtures/config.yml", format!("api_key: {fixture}\n"));
        shop.write("notes.txt", format!("{own} and {fixture}\n"));
        shop.mount();
        shop.inside(&format!("echo 'api_key: {own}' > config.yml")).ok();
        for _ in 0..2 {
            assert_eq!(shop.read_view("notes.txt"), shop.read_real("notes.txt"));
            shop.remount();
        }
    });
}

#[test]
fn every_reading_of_an_env_entry_is_known() {
    isolated(|shop| {
        let [a, b, c, d, e, f] = [20, 21, 22, 23, 24, 25].map(|seed| noise(seed, 20));
        let (c, d) = (c.split_at(9), d.split_at(9));
        let entries = [
            (format!("A_KEY={a}#comment"), a.clone()),
            (format!("export B_KEY={b};"), b.clone()),
            (format!("C_KEY='{}\\'{}'", c.0, c.1), format!("{}'{}", c.0, c.1)),
            (format!("D_KEY=\"{}\"'{}'", d.0, d.1), [d.0, d.1].concat()),
            (format!("export X=1 E_KEY={e} Y=2"), e.clone()),
            (format!("F_KEY={f}$UNSET"), f.clone()),
        ];
        shop.write(".env", entries.iter().map(|(entry, _)| format!("{entry}\n")).collect::<String>());
        shop.write("out.txt", entries.iter().map(|(_, value)| format!("got {value}\n")).collect::<String>());
        shop.mount();
        entries.iter().for_each(|(_, value)| assert_masked(shop, "out.txt", value));
    });
}
