# Add this to compose.yaml to share the traffic with the old servers, as docs/guides/cutover.md describes.
#   CUTOVER=/srv/cutover docker compose -f deploy/compose.yaml -f deploy/compose.cutover.yaml up
# CUTOVER is a folder with cutover.yaml, and any certificate that it names. The gateway's user, 10001, must be able to read them.
services:
  gateway:
    environment:
      TRITONGATE_CUTOVER: /settings/cutover.yaml
      XDG_STATE_HOME: /var/tmp
    volumes:
      # The whole folder: an editor replaces the file, and a mount of the file alone would keep showing the old one.
      - {type: bind, source: "${CUTOVER:?set it to the absolute path of the folder with cutover.yaml}", target: /settings, read_only: true}
      # The gateway keeps a copy of the file in force there, so that a restart cannot finish a move too early.
      - {type: volume, source: cutover-state, target: /var/tmp}
volumes:
  cutover-state: {}
