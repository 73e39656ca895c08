"""The tokens that the tests' cluster secret gives."""

from kvbaton_core.rpc.peers import Peering
from kvbaton_core.rpc.secret import derive, find_secret

PEERING = Peering(derive(find_secret(), "workers"))
ADMIN_TOKEN = derive(find_secret(), "admin")
RESUME_SECRET = derive(find_secret(), "resume")
