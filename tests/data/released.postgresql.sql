-- A database as version 0.1.0 left it, after one weight update. Never edit this.
CREATE TABLE public.control (
    id integer NOT NULL,
    run character varying(32),
    state json NOT NULL,
    operation character varying(32)
);
CREATE TABLE public.operations (
    number integer NOT NULL,
    id character varying(32) NOT NULL,
    kind character varying(32) NOT NULL,
    arguments json NOT NULL,
    owner character varying(32) NOT NULL,
    state character varying(16) NOT NULL,
    error text,
    started_at double precision NOT NULL,
    finished_at double precision
);
CREATE SEQUENCE public.operations_number_seq
    AS integer
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.operations_number_seq OWNED BY public.operations.number;
CREATE TABLE public.sluice_schema (
    version_num character varying(32) NOT NULL
);
ALTER TABLE ONLY public.operations ALTER COLUMN number SET DEFAULT nextval('public.operations_number_seq'::regclass);
INSERT INTO public.control VALUES (1, 'run', '{"database": "a23442f1c9c045aaae69cb08b5bfe8b0", "revision": 2, "epoch": 1, "generation": 1, "cleared": {"device": 2, "host": 2, "store": 2}, "recomputed": 2, "aborted": 0, "transfers_paused": false, "paused": true, "asleep": [], "sleep_level": 1, "weights": {"digest": "digest", "version": "step 7 \ud83e\udd8a", "source": "folder"}, "preparing": null}', NULL);
INSERT INTO public.operations VALUES (1, 'aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa', 'weights', '{"model": "folder"}', 'bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbb', 'done', NULL, 1798198232.8964534, 1798198232.909744);
INSERT INTO public.sluice_schema VALUES ('control');
SELECT pg_catalog.setval('public.operations_number_seq', 1, true);
ALTER TABLE ONLY public.control
    ADD CONSTRAINT control_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.operations
    ADD CONSTRAINT operations_id_key UNIQUE (id);
ALTER TABLE ONLY public.operations
    ADD CONSTRAINT operations_pkey PRIMARY KEY (number);
ALTER TABLE ONLY public.sluice_schema
    ADD CONSTRAINT sluice_schema_pkc PRIMARY KEY (version_num);
