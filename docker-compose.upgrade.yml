# Copies the database in the `postgres` volume from PostgreSQL 17 to 18. See docs/upgrading.md.
name: kansmith

services:
  # It has the name of the service in docker-compose.yml, so that only one server opens the volume.
  postgres:
    image: postgres:17
    stop_grace_period: 60s
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --port, "5432"]
      interval: 5s
      start_period: 10m

  upgrade:
    image: postgres:18
    user: postgres
    environment:
      OLD_HOST: postgres
      OLD_PGDATA: /var/lib/postgresql
      PGUSER: kansmith
      PGPASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    volumes: ["postgres:/var/lib/postgresql"]
    depends_on:
      postgres: { condition: service_healthy }
    # The image sets PGDATA. It appears only once the copy is complete, and until then the
    # image refuses to start on this volume. The files of version 17 are left in place.
    command:
      - bash
      - -euo
      - pipefail
      - -c
      - |
        if [ -s "$$PGDATA/PG_VERSION" ]; then
          echo "The database is already upgraded."
          exit
        fi
        staging="$$PGDATA.partial"
        rm -rf "$$staging"
        initdb --pgdata "$$staging" --username "$$PGUSER" --pwfile <(echo "$$PGPASSWORD") \
          --encoding UTF8 --auth scram-sha-256 --no-instructions
        sockets=$$(mktemp -d)
        pg_ctl start --pgdata "$$staging" --options "-h '' -k $$sockets"
        trap 'pg_ctl stop --pgdata "$$staging"' ERR
        pg_dump --host "$$OLD_HOST" --create kansmith |
          psql --host "$$sockets" --dbname postgres --quiet --set ON_ERROR_STOP=1 >/dev/null
        pg_ctl stop --pgdata "$$staging"
        cp "$$OLD_PGDATA/pg_hba.conf" "$$staging"
        mv --no-target-directory "$$staging" "$$PGDATA"
        echo "The database is upgraded."

volumes:
  postgres:
