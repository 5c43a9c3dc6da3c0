"""What the turns of one worker share."""

from wakeline.core.database import Database
from wakeline.core.wakeups import create_redis_client
from wakeline.models.restores.key_namespaces import KeyNamespaces
from wakeline.models.services import Services
from wakeline.worker.mcp_client.servers import Servers
from wakeline.worker.turns.agent_snapshots import SnapshotCache
from wakeline.worker.turns.late_calls import LateCalls
from wakeline.worker.turns.model_monitor import ModelMonitor


class TurnResources:
    def __init__(self, services: Services, db: Database, servers: Servers) -> None:
        self.services = services
        self.db = db
        self.servers = servers
        self.snapshots = SnapshotCache(services, db, servers)
        self.late_calls = LateCalls(services, db)
        redis_client = create_redis_client(services.settings.get_required("redis_url"))
        self.key_namespaces = KeyNamespaces(redis_client, services.restore_detector)
        self.model_monitor = ModelMonitor(services.db)
