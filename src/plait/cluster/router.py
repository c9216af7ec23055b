"""`Placement` behind Ray Serve's hook. Serve ships this module by value, so it holds nothing else."""

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from plait.cluster.placement import Placement, Ticket


class PrefixRouter(RequestRouter):  # type: ignore[misc]
    def initialize_state(self, max_running_requests: int | None) -> None:
        self._placement = Placement(max_running_requests=max_running_requests)

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest
    ) -> list[list[RunningReplica]]:
        """Serve takes the first that answers and has room."""
        pending_request.routing_context.should_backoff = True  # if none does; by default it would spin
        named = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        ticket: Ticket = pending_request.kwargs["ticket"]
        return [[named[name]] for name in self._placement.rank(ticket, list(named))]

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: object) -> None:
        pending_request.kwargs["ticket"].replica = replica_id.unique_id
