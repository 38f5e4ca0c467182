// Browser storage: the API key, which all tabs share, and each tab's drafts of forms.

const CREDENTIALS_ITEM = "kansmith";

/** Dispatches `change` when this tab or another signs in or out. */
export const sessionEvents = new EventTarget();

/** Returns `{ key, id }` or null. `id` is known only for a key created for this browser. */
export const getCredentials = () => JSON.parse(localStorage.getItem(CREDENTIALS_ITEM));

export const saveCredentials = (credentials) =>
  localStorage.setItem(CREDENTIALS_ITEM, JSON.stringify(credentials));

/** `error` explains why, unless the user asked to sign out. */
export function clearCredentials(error) {
  localStorage.removeItem(CREDENTIALS_ITEM);
  announceChange(error);
}

export const loadDraft = (name) => JSON.parse(sessionStorage.getItem(name));

export const saveDraft = (name, draft) => sessionStorage.setItem(name, JSON.stringify(draft));

/** Returns a `Map` that is emptied on sign-out. */
export function createSessionCache() {
  const cache = new Map();
  sessionEvents.addEventListener("change", () => getCredentials() || cache.clear());
  return cache;
}

function announceChange(error) {
  if (!getCredentials()) sessionStorage.clear();
  sessionEvents.dispatchEvent(new CustomEvent("change", { detail: error }));
}

// A null key means that another tab cleared the whole storage.
addEventListener(
  "storage",
  ({ key }) => [CREDENTIALS_ITEM, null].includes(key) && announceChange(),
);
// A page in the back/forward cache receives no storage events.
addEventListener("pageshow", (event) => event.persisted && !getCredentials() && announceChange());
