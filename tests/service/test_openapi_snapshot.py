"""The OpenAPI document equals its snapshot, apart from descriptions.

After an intended change to the API, regenerate the snapshot and review its diff:

    python -m tests.service.test_openapi_snapshot
"""

import json
import tempfile
from pathlib import Path

from kan_store.settings import Settings
from kan_store.store import Store
from service.app import create_app

SNAPSHOT_PATH = Path(__file__).with_name("openapi.json")


def remove_descriptions(node):
    """Copy `node` without description texts. A property named `description` is kept."""
    match node:
        case dict():
            return {
                key: remove_descriptions(value)
                for key, value in node.items()
                if not (key == "description" and isinstance(value, str))
            }
        case list():
            return [remove_descriptions(item) for item in node]
    return node


def serialize_document(document):
    return json.dumps(remove_descriptions(document), indent=1, sort_keys=True) + "\n"


def test_openapi_document_matches_snapshot(api):
    actual = serialize_document(api.json("GET", "/openapi.json"))
    assert actual.splitlines() == SNAPSHOT_PATH.read_text().splitlines(), __doc__


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        urls = dict.fromkeys(("database_url", "broker_url", "storage_url"))
        app = create_app(Store(Settings(home=Path(directory), **urls)))
        SNAPSHOT_PATH.write_text(serialize_document(app.openapi()))
