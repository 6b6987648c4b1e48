"""A proxy before an object store, which counts requests, slows them, and makes chosen ones fail."""

import dataclasses
import http.client
import threading
import time
from urllib.parse import urlsplit

from tests.support.loopback import Reply, Server, refusal


class Proxy(Server):
    """`rule(proxy, request)` answers each request. Those below are the usual ones."""

    def __init__(self, upstream, delay=0.0, rate=None):
        super().__init__()
        self._upstream, self._delay, self.rate = urlsplit(upstream).netloc, delay, rate
        self._local = threading.local()
        self.rule = forward
        self.log = []

    def answer(self, request):
        self.log.append(dataclasses.replace(request, body=len(request.body)))
        time.sleep(self._delay)
        return self.rule(self, request)

    def finish_request(self, *arguments):
        self._local.connection = http.client.HTTPConnection(self._upstream)
        try:
            super().finish_request(*arguments)
        finally:
            self._local.connection.close()

    def forward(self, request):
        """The Host header stays, since the signature covers it."""
        own = getattr(self._local, "connection", None)
        connection = own or http.client.HTTPConnection(self._upstream)
        try:
            connection.request(request.method, request.target, request.body, request.headers)
            reply = connection.getresponse()
            headers = {name.lower(): value for name, value in reply.getheaders()}
            for name in ("transfer-encoding", "connection", "keep-alive"):
                headers.pop(name, None)
            return Reply(reply.status, reply.read(), headers)
        finally:
            if not own:
                connection.close()


def forward(proxy, request):
    return proxy.forward(request)


def throttle(proxy, request):
    return refusal(503, "SlowDown")


def fail(proxy, request):
    return refusal(500, "InternalError")


def deny(proxy, request):
    return refusal(403, "AccessDenied")


def reset(proxy, request):
    return None


def lose_reply(proxy, request):
    proxy.forward(request)


def cut(proxy, request):
    return dataclasses.replace(proxy.forward(request), mishap="cut")


def stall(proxy, request):
    return dataclasses.replace(proxy.forward(request), mishap="stall")


def hang(proxy, request):
    proxy.closing.wait()


def when(matches, rule, times=None):
    """`rule` for the requests that match, or for the first `times` of them. `hits` lists those."""
    lock = threading.Lock()

    def chosen(proxy, request):
        with lock:
            is_hit = matches(request) and (times is None or len(chosen.hits) < times)
            if is_hit:
                chosen.hits.append(request)
        return (rule if is_hit else forward)(proxy, request)

    chosen.hits = []
    return chosen
