//! A task uses a secret through a broker of its own.

use crate::api::WELCOME;
use crate::common::isolated;
use crate::internet::Internet;
use crate::logged;

#[test]
fn a_task_has_a_placeholder_even_if_it_gets_the_whole_env_file() {
    isolated(|shop| {
        let net = Internet::start(shop);
        let command =
            r#"['bash', '-ec', 'rev <<< $STRIPE_KEY | cut -c25-; curl -sS -u $STRIPE_KEY: https://api.stripe.com']"#;
        for hosts in ["hosts = []", ""] {
            let task = format!("[tasks.job]\ncommand = {command}\nsecrets = ['APP']\nuse = ['STRIPE_KEY']\n{hosts}");
            let out =
                net.run(&format!("secrets.APP.dotenv = '.env'\n{task}"), "", "veilfs task job; echo $STRIPE_KEY").ok();
            assert_eq!(out, format!("DETCADER_evil_ks\n{WELCOME}\n"));
        }
        assert_eq!(logged(shop, "used"), ["GET api.stripe.com:443 STRIPE_KEY 200"; 2]);
    });
}
