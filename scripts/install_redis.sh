#!/bin/sh
# Installs Redis with the system's package manager, if that takes no sudo or SUDO=sudo allows it.
# It never fails, since kvbaton also serves without Redis.

has() { command -v "$1" >/dev/null 2>&1; }

if has redis-server || has valkey-server; then
    exit 0
elif has brew; then
    echo "Installing Redis with Homebrew"
    brew install redis || echo "Redis could not be installed; carrying on without it."
    exit 0
elif has apt-get; then
    install="apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq redis-server"
elif has dnf; then
    install="dnf install -y redis || dnf install -y valkey"
elif has pacman; then
    install="pacman -S --noconfirm valkey"
else
    echo "Redis is not installed, and there is no package manager here that this script knows."
    exit 0
fi

if [ "$(id -u)" -eq 0 ] || [ -n "$SUDO" ]; then
    echo "Installing Redis: $install"
    $SUDO sh -c "$install" || echo "Redis could not be installed; carrying on without it."
else
    echo "Redis is not installed, and installing it takes root. To allow that, run: make redis SUDO=sudo"
fi
