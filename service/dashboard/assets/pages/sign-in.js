// Signing in, with a link or a key, and signing out.

import { deleteResource, fetchOrThrow } from "../api.js";
import { labelControl } from "../components/controls.js";
import { createForm } from "../components/forms.js";
import { createAlert, createCard, createHeading } from "../components/layout.js";
import { h } from "../dom.js";
import { clearCredentials, getCredentials, saveCredentials } from "../session.js";

export async function redeemTicket(ticket) {
  const response = await fetchOrThrow("sign-in", { method: "POST", headers: { Ticket: ticket } });
  saveCredentials(await response.json());
}

/** Revokes a key that was created for this browser. A pasted key is only removed from storage. */
export async function signOut() {
  const keyId = getCredentials()?.id;
  const revocation = keyId && deleteResource(`keys/${keyId}`);
  clearCredentials();
  await Promise.allSettled([revocation]);
}

export function renderSignInPage({ signInError, onSignedIn }) {
  const input = h("input", {
    type: "password",
    autocomplete: "off",
    required: true,
    pattern: "[ -~]+",
  });
  async function onSubmit() {
    const key = input.value.trim();
    await fetchOrThrow("v1/runs?limit=1", { headers: { Authorization: `Bearer ${key}` } });
    saveCredentials({ key });
    onSignedIn();
  }
  const form = createForm({ submitLabel: "Sign in", onSubmit }, labelControl("API key", input));
  return h(
    "div",
    { class: "stack narrow" },
    createHeading("Sign in"),
    signInError && createAlert(signInError),
    createCard(
      "With a link",
      [],
      h("p", {}, "Run this in a terminal, and open the link that it prints."),
      h("pre", {}, "kansmith dashboard"),
    ),
    createCard("With a key", [], form.element),
  );
}
