"""A real SFTP server on loopback, confined to one folder."""

import asyncio
import contextlib
import threading

import asyncssh


class Server(asyncssh.SSHServer):
    def password_auth_supported(self):
        return True

    def validate_password(self, username, password):
        return password == "dummy-password"


@contextlib.contextmanager
def serve(folder):
    """Yields the URL of its root, and the options that open it."""
    loop = asyncio.new_event_loop()

    async def listen():
        return await asyncssh.listen(
            "127.0.0.1",
            0,
            server_factory=Server,
            server_host_keys=[asyncssh.generate_private_key("ssh-ed25519")],
            sftp_factory=lambda channel: asyncssh.SFTPServer(channel, chroot=bytes(folder)),
        )

    server = loop.run_until_complete(listen())
    threading.Thread(target=loop.run_forever, daemon=True).start()
    options = {"look_for_keys": False, "allow_agent": False}
    try:
        yield f"sftp://me:dummy-password@127.0.0.1:{server.get_port()}", options
    finally:
        loop.call_soon_threadsafe(server.close)
