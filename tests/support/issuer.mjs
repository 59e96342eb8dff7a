// oidc-provider with one public client. Any password signs in the account that is named.
import { readFileSync } from "node:fs";
import { pathToFileURL } from "node:url";

const { default: Provider } = await import(pathToFileURL(process.argv[2]));
const { port, keys, back, seconds } = JSON.parse(readFileSync("settings.json", "utf8"));

new Provider(`http://127.0.0.1:${port}`, {
  jwks: { keys },
  clients: [
    {
      client_id: "kvgraft",
      token_endpoint_auth_method: "none",
      grant_types: ["authorization_code", "refresh_token", "urn:ietf:params:oauth:grant-type:device_code"],
      redirect_uris: [back],
    },
  ],
  features: { deviceFlow: { enabled: true } },
  claims: { email: ["email", "email_verified"], profile: ["groups"] },
  conformIdTokenClaims: false,
  ttl: { IdToken: seconds },
  findAccount: (_, name) => ({
    accountId: name,
    claims: () => ({ sub: name, email: `${name}@example.com`, email_verified: true, groups: ["staff", name] }),
  }),
}).listen(port, "127.0.0.1");
