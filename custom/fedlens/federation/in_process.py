"""Sites as objects in this process: the same steps through the same gate, without NVFLARE."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedlens.arrays import pack, unpack
from fedlens.federation.agent import Agent
from fedlens.federation.gate import Message
from fedlens.federation.site import DemoWriter
from fedlens.federation.site_config import SiteConfig
from fedlens.federation.summing import Means


class InProcess:
    """Messages are encoded and decoded as on a wire, so the server and the sites share no object."""

    def __init__(
        self,
        configs: Mapping[str, SiteConfig],
        network: Any = None,
        demos: Mapping[str, DemoWriter] | None = None,
        *,
        blur: float = 1.0,
    ) -> None:
        """A `blur` of 0 is for a site's own look at its file."""

        def agent(name: str) -> Agent:
            return Agent(name, lambda: configs[name], configs[name].state, demos or {}, network, blur)

        self.agents = {name: agent(name) for name in configs}

    def close(self) -> None:
        """Do what the end of a site's process does."""
        for agent in self.agents.values():
            agent.close()

    def exchange(self, sites: Sequence[str], message: Message) -> dict[str, Message]:
        sent, replies = pack(message), {}
        for site in sites:
            agent = self.agents[site]
            replies[site] = unpack(pack(agent.release(agent.prepare(unpack(sent)))))
            if "error" in replies[site]:
                break
        return replies

    def filter_means(self, means: Means) -> Means:
        return means
