import os

SECRET_KEY = "test"
USE_TZ = True
# Results are kept in every schema, so one that is stored in the wrong one raises no error.
TENANT_APPS = ["django.contrib.contenttypes", "django_celery_results"]
INSTALLED_APPS = SHARED_APPS = ["django_tenants", "tenants", *TENANT_APPS]
TENANT_MODEL = "tenants.Tenant"
TENANT_DOMAIN_MODEL = "tenants.Domain"
DATABASE_ROUTERS = ["django_tenants.routers.TenantSyncRouter"]
DATABASES = {
    "default": {
        "ENGINE": "django_tenants.postgresql_backend",
        "HOST": "127.0.0.1",
        "PORT": os.environ["DATABASE_PORT"],
        "NAME": "postgres",
        "USER": "postgres",
    }
}
