# From the repository's root: docker build -f deploy/Dockerfile -t paceline .
FROM rust:1.95-bookworm AS build
COPY . /src
RUN cargo install --locked --path /src --root /out && strip /out/bin/paceline

FROM debian:bookworm-slim
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home paceline
COPY --from=build /out/bin/paceline /usr/local/bin/
USER 10001
WORKDIR /home/paceline
ENTRYPOINT ["paceline"]
