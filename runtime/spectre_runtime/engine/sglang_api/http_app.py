"""SGLang's HTTP application."""

from fastapi import FastAPI
from sglang.srt.entrypoints import http_server

app: FastAPI = http_server.app
