"""The service that a team would write without boxps: FastAPI, rows in Redis, and ONNX Runtime.

`ranking.py` runs one of these workers for each core.
"""

import socket
import sys

import numpy as np
import orjson
import redis
import uvicorn
from fastapi import FastAPI, Request, Response
from ranking_load import PREDICT, SLOTS, open_session
from xxhash import xxh3_64_digest, xxh3_64_intdigest

assert redis.utils.HIREDIS_AVAILABLE

http_port, redis_port, onnx_file = sys.argv[1:]
app = FastAPI()
# redis.asyncio packs its commands in Python. With a worker for each core, blocking is faster.
store = redis.Redis("127.0.0.1", int(redis_port))
session = open_session(onnx_file)
(pooled,) = session.get_inputs()
seeds = {slot: xxh3_64_intdigest(slot.encode()) for slot in SLOTS}
unknown = bytes(4 * pooled.shape[2])


@app.post(PREDICT)
async def predict(request: Request) -> Response:
    body = orjson.loads(await request.body())
    instances = body["instances"]
    context = body.get("context", {})
    keys = []
    places = np.empty((len(instances), len(SLOTS)), np.intp)
    for number, (slot, seed) in enumerate(seeds.items()):
        values = [context[slot]] if slot in context else [one[slot] for one in instances]
        distinct = {value: place for place, value in enumerate(set(values), len(keys))}
        keys += [xxh3_64_digest(value.encode(), seed) for value in distinct]
        places[:, number] = [distinct[value] for value in values]
    found = b"".join([row or unknown for row in store.mget(keys)])
    rows = np.frombuffer(found, np.float32).reshape(len(keys), -1)
    (scores,) = session.run(None, {pooled.name: rows[places]})
    reply = orjson.dumps({"predictions": scores.ravel()}, option=orjson.OPT_SERIALIZE_NUMPY)
    return Response(reply, media_type="application/json")


# With uvicorn's --workers, one worker may take all connections. This way the kernel spreads them.
listening = socket.create_server(("127.0.0.1", int(http_port)), reuse_port=True)
print("listening", flush=True)
quiet = {"access_log": False, "proxy_headers": False, "log_level": "warning"}
uvicorn.Server(uvicorn.Config(app, loop="uvloop", http="httptools", **quiet)).run([listening])
