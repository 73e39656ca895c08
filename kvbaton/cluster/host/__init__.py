"""What runs on each host of `ray up` beside Ray, so that the cluster outlives its head. `deploy/host.sh` drives it."""
