"""The dashboard's files, served as they are written: there is no build step."""

from pathlib import Path

from fastapi import APIRouter
from fastapi.responses import FileResponse

from service.problems import Problem

ASSET_DIRECTORY = Path(__file__).parent / "assets"
# Named here, since Windows' registry may call a script plain text, which browsers refuse to run.
MEDIA_TYPES = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
}
ASSET_PATHS = {
    path.relative_to(ASSET_DIRECTORY).as_posix(): path
    for path in ASSET_DIRECTORY.rglob("*")
    if path.suffix in MEDIA_TYPES
}
HEADERS = {
    # Trusted Types with no policy: the browser itself refuses to turn any text into markup.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self' blob:; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}

router = APIRouter(include_in_schema=False)


@router.get("/")
async def get_index() -> FileResponse:
    return await get_asset("index.html")


@router.get("/assets/{name:path}")
async def get_asset(name: str) -> FileResponse:
    if name not in ASSET_PATHS:
        raise Problem(404, "not_found", "The dashboard has no such file.")
    return FileResponse(
        ASSET_PATHS[name], media_type=MEDIA_TYPES[ASSET_PATHS[name].suffix], headers=HEADERS
    )
