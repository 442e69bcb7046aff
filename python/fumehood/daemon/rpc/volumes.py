"""The calls about volumes."""

from collections.abc import Iterator
from dataclasses import dataclass

from grpc import ServicerContext

from fumehood.daemon.rpc.access import Access
from fumehood.daemon.rpc.status import reported
from fumehood.daemon.volumes import Volumes
from fumehood.v1 import fumehood_pb2 as pb


@dataclass
class VolumeCalls:
    access: Access
    volumes: Volumes

    def Volumes(
        self, request: pb.VolumesRequest, context: ServicerContext
    ) -> Iterator[pb.VolumesResponse]:
        with reported(context):
            self.access.require_owner(context)
            for name in self.volumes.names():
                yield pb.VolumesResponse(name=name)

    def RemoveVolume(
        self, request: pb.RemoveVolumeRequest, context: ServicerContext
    ) -> pb.RemoveVolumeResponse:
        with reported(context):
            self.access.require_owner(context)
            self.volumes.remove(request.name)
            return pb.RemoveVolumeResponse()
